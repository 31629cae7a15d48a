from isolarm.util.backoff import compute_backoff


def test_delay_doubles_up_to_maximum():
    assert [compute_backoff(index) for index in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert [compute_backoff(index, initial=80, maximum=300) for index in range(3)] == [80, 160, 300]


def test_large_retry_index_does_not_overflow():
    assert compute_backoff(10**6) == 60
