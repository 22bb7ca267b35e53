from raycompile.cluster.scheduling.claims import KEEP_S, STALE_S, Claims


def test_one_client_decides_at_a_time_until_it_gives_up_or_goes():
    decisions = Claims()
    assert [decisions.claim("key", client, 0) for client in "ab"] == [True, False]
    decisions.publish("key", "b", None, 0)
    assert not decisions.claim("key", "b", 0)
    decisions.publish("key", "a", None, 0)
    assert decisions.claim("key", "b", 0)
    decisions.drop_client("b")
    assert decisions.claim("key", "c", 0)


def test_a_silent_owner_is_passed_over_and_the_first_result_stands():
    decisions = Claims()
    decisions.claim("key", "a", 0)
    decisions.heard_from("a", STALE_S)
    assert not decisions.claim("key", "b", STALE_S + 1)
    assert decisions.claim("key", "b", 2 * STALE_S)
    assert [decisions.publish("key", client, client, 99) for client in "ba"] == ["b", "b"]


def test_a_result_is_left_to_the_store_after_a_while():
    decisions = Claims()
    decisions.publish("key", "a", "1", 0)
    assert [decisions.result("key", now) for now in (1, KEEP_S + 1)] == ["1", None]
