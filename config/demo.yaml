# What `make run` starts: this machine's metrics, and a made-up service that soon misbehaves.
state_dir: ../state

sources:
  host:
    type: host
  demo:
    type: demo
    step: 1s

sinks:
  terminal:
    type: console
