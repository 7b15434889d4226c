from shoal_shard.server.restarts import Restarts


def test_restarts_that_never_serve_are_bounded():
    restarts = Restarts(3)
    assert [restarts.delay_s(served_s) for served_s in (5, None, None, None)] == [1, 2, 4, None]


def test_a_shard_that_keeps_crashing_backs_off_until_it_has_served_steadily():
    restarts = Restarts(1)
    assert [restarts.delay_s(served_s) for served_s in (*[5] * 7, 600, 5)] == [1, 2, 4, 8, 16, 30, 30, 1, 2]


def test_no_attempts_means_no_restart():
    assert Restarts(0).delay_s(600) is None
