"""The retry policy, on a simulated clock."""

import math
import unittest

from scrollgate import ConnectionFailedError, RateLimitedError
from scrollgate._retry import Backoff, parse_retry_after


class RetryTest(unittest.TestCase):
    def test_delays_grow_to_15_seconds_with_jitter(self) -> None:
        backoff = Backoff(math.inf)
        delays = [backoff.delay(ConnectionFailedError(""), now=0) or 0 for _ in range(2_000)]
        self.assertTrue(0.05 <= delays[0] <= 0.1)
        self.assertTrue(all(7.5 <= delay <= 15 for delay in delays[10:]))
        self.assertGreater(len(set(delays[10:])), 1_000)

    def test_no_wait_ends_later_than_retry_for_after_the_first_failure(self) -> None:
        backoff, error = Backoff(30), RateLimitedError(429, {}, retry_after=20)
        self.assertEqual([backoff.delay(error, now) for now in (100, 110, 111)], [20, 20, None])

    def test_retry_after_is_seconds_or_any_form_of_http_date(self) -> None:
        date = "Sun, 06 Nov 1994 08:49:07 GMT"
        for value in [
            "30",
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
        ]:
            self.assertEqual(parse_retry_after(value, date), 30, value)
        self.assertEqual(
            [parse_retry_after(value, "") for value in ["", "-1", date, "9" * 400]], [None, None, 0, 86400]
        )
