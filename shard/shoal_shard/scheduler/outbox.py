"""What one router is about to be told."""

from shoal.v1.shard_pb2 import ShardMessage
from shoal_shard.memory.journal import CacheWatch


class Outbox:
    def __init__(self) -> None:
        self.cache: CacheWatch | None = None
        # Tokens collect in lists, which are several times cheaper to append to than a message's fields.
        self.ids: list[int] = []
        self.token_ids: list[int] = []
        self.message = ShardMessage()

    def __bool__(self) -> bool:
        return bool(self.ids or self.cache or self.message.ListFields())

    def take(self) -> ShardMessage:
        if self.cache:
            self.cache.report(self.message.cache)
        message, self.message = self.message, ShardMessage()
        message.ids.extend(self.ids)
        message.token_ids.extend(self.token_ids)
        self.ids.clear()
        self.token_ids.clear()
        return message
