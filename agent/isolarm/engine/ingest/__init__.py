"""From batches to records and samples: parser selection and step inference."""
