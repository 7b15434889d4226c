"""What one router is about to be told."""

import grpc

from shoal.v1.shard_pb2 import ShardMessage
from shoal_shard.scheduler.journal import CacheWatch


class Outbox:
    def __init__(self) -> None:
        self.cache: CacheWatch | None = None
        # Tokens collect in lists, which are several times cheaper to append to than a message's fields.
        self.ids: list[int] = []
        self.token_ids: list[int] = []
        self.accepted_drafts: list[bool] = []
        self.rejected_drafts: list[int] = []
        self.message = ShardMessage()

    def __bool__(self) -> bool:
        return bool(self.ids or self.cache or self.message.ListFields())

    def refuse(self, request_id: int, code: grpc.StatusCode, reason: str) -> None:
        self.message.finishes.add(id=request_id, error_code=code.value[0], error_message=reason)

    def note_drafts(self, tokens: int, accepted: int, rejected: int) -> None:
        """Of the `tokens` that one request has just been given, the first `accepted` were drafts."""
        self.accepted_drafts += [True] * accepted + [False] * (tokens - accepted)
        self.rejected_drafts += [0] * (tokens - 1) + [rejected]

    def take(self) -> ShardMessage:
        if self.cache:
            self.cache.report(self.message.cache)
        message, self.message = self.message, ShardMessage()
        message.ids.extend(self.ids)
        message.token_ids.extend(self.token_ids)
        self.ids, self.token_ids = [], []
        if self.accepted_drafts:
            message.accepted_drafts.extend(self.accepted_drafts)
            message.rejected_drafts.extend(self.rejected_drafts)
            self.accepted_drafts, self.rejected_drafts = [], []
        return message
