"""What takes long on the way out is done a part at a time, with turns of the loop between."""

import asyncio
import json
import time
from unittest.mock import AsyncMock, Mock

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH
from shoal.v1.shard_pb2 import ShardMessage, ShardRequest
from shoal_router.http.writing import BLOCK_CHARACTERS, array, json_parts, write
from shoal_router.multiplexer import Multiplexer
from shoal_router.slices import SLICE_S, Slices


def with_turns(work, events):
    """Runs `work`, and adds "turn" to `events` at each turn of the loop."""

    async def scenario():
        task = asyncio.ensure_future(work())
        while not task.done():
            events.append("turn")
            await asyncio.sleep(0)
        task.result()

    asyncio.run(scenario())
    return events


def test_tasks_that_share_slices_pass_in_order_and_let_the_loop_turn_between():
    async def work(index):
        await slices.wait()
        time.sleep(2 * SLICE_S)
        events.append(index)

    slices, events = Slices(), []
    assert with_turns(lambda: asyncio.gather(*map(work, range(3))), events)[:6] == ["turn", 0, "turn", 1, "turn", 2]


def test_a_long_reply_is_made_as_it_is_written_and_equals_the_plain_json():
    def item(at):
        events.append(at)
        return {"é": "x" * 100, "at": at}

    def reply(long, lazy):
        return {"a": lazy([{"b": [long(map(item, range(5000)), 5000), None]}, {}]), "c": lazy([]), "d": long([], 0)}

    events, response = [], AsyncMock()
    with_turns(lambda: write(response, json_parts(reply(array, iter))), events)
    made_in_a_turn = [len(run.split()) for run in " ".join(map(str, events)).split("turn")]
    assert max(made_in_a_turn) * 100 < BLOCK_CHARACTERS
    written = b"".join(call.args[0] for call in response.write.call_args_list)
    assert written.decode() == json.dumps(reply(lambda items, _: list(items), list))


def test_a_step_of_slow_tokens_is_handed_out_over_several_turns_and_cancels_nothing_that_has_ended():
    async def work():
        requests = Multiplexer()

        def end_at_once(token_id):
            time.sleep(SLICE_S / 32)
            events.append(token_id)
            requests.cancel(token_id)

        ids = [requests.submit(ShardRequest(), Mock(on_token=end_at_once)) for _ in range(256)]
        await requests.next_message()
        mail = asyncio.ensure_future(requests.next_message())
        finishes = [{"id": id_, "reason": FINISH_REASON_LENGTH} for id_ in ids]
        await requests.deliver(ShardMessage(ids=ids, token_ids=ids, finishes=finishes))
        await asyncio.sleep(0)
        assert mail.cancel()

    events = []
    with_turns(work, events)
    assert [event for event in events if event != "turn"] == list(range(1, 257))
    assert "turn" in events[events.index(1) : events.index(256)]
