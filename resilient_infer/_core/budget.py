"""Token buckets that limit extra work. Source: gRPC's retry throttling (gRFC A6).

Tokens are earned by success and never by time, so an outage cannot refill them. Each model has its own.
"""

from __future__ import annotations

CAPACITY = 10.0  # the burst that a quiet client may cause
EARNED_PER_SUCCESS = 0.1  # at most one extra execution for ten answers
# Copies have to be earned first, or a service of many processes would get a burst of them from each.
FIRST_COPIES = 0.5


class Budget:
    __slots__ = ("on_loan", "tokens")

    def __init__(self, tokens: float) -> None:
        self.tokens = tokens
        self.on_loan = 0  # tokens that will be refunded if the attempts that they paid for win

    def deposit(self, tokens: float = EARNED_PER_SUCCESS) -> None:
        self.tokens = min(CAPACITY, self.tokens + tokens)

    def allows(self, *, on_credit: bool = False) -> bool:
        return self.tokens >= 1 - (CAPACITY if on_credit else 0)

    def withdraw(self, tokens: float = 1.0, *, most_debt: float = 2 * CAPACITY) -> None:
        self.tokens = max(-most_debt, self.tokens - tokens)

    def lend(self) -> None:
        self.withdraw()
        self.on_loan += 1

    def close_loan(self, *, refund: bool) -> None:
        self.on_loan -= 1
        if refund:
            self.deposit(1)
