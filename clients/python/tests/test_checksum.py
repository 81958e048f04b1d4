"""Compares digests with those of the rfc8785 package and a literal reading of the integer rule."""

import hashlib
import json
import math
import random
import struct
import unittest
from fractions import Fraction
from typing import Any

import rfc8785

from scrollgate import digest

# Each of these takes part in an escape, in the order of keys, or in the search for long integers.
FRAGMENTS = [*'"\\/:,[-.e0a \0\x1f\x7f\né\u2028\ud7ff\ue000\uffff😀\U0010ffff', "9007199254740993"]


def integer_rule(token: str) -> float | str:
    return float(token) if Fraction(rfc8785.dumps(float(token)).decode()) == int(token) else token


def model_digest(object_id: str, text: str) -> int:
    canonical = rfc8785.dumps([object_id, json.loads(text, parse_int=integer_rule)])
    return int.from_bytes(hashlib.sha256(canonical).digest()[:16], "big")


def random_text(rng: random.Random) -> str:
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(5)))


def random_number(rng: random.Random) -> float:
    any_double: float = struct.unpack("d", rng.randbytes(8))[0]
    magnitude = rng.choice(
        [
            any_double if math.isfinite(any_double) else 0.0,
            rng.random() * 10.0 ** rng.randrange(-9, 24),
            10.0 ** rng.randrange(-9, 24),
            rng.randrange(10 ** rng.randrange(1, 30)),
            rng.choice([2**53, 2**60, 2**63, 2**64, 10**21, 10**23, 10**308]) + rng.randrange(-2, 3),
        ]
    )
    return magnitude * rng.choice([1, -1])


def random_value(rng: random.Random, depth: int) -> Any:
    match rng.randrange(6 if depth else 4):
        case 0:
            return rng.choice([None, True, False])
        case 1:
            return random_text(rng)
        case 2 | 3:
            return random_number(rng)
        case 4:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        case _:
            return {random_text(rng): random_value(rng, depth - 1) for _ in range(rng.randrange(5))}


class DigestTest(unittest.TestCase):
    def test_random_objects_have_the_models_digest(self) -> None:
        for seed in range(5_000):
            rng = random.Random(seed)
            value = {random_text(rng): random_value(rng, 3) for _ in range(4)}
            object_id, text = random_text(rng), json.dumps(value, ensure_ascii=rng.random() < 0.5)
            self.assertEqual(digest(object_id, text), model_digest(object_id, text), f"seed {seed}: {text}")

    def test_invalid_json_raises_value_error(self) -> None:
        for text in ["", "{", '{"n":1e999}', '{"n":NaN}', '{"n":' + "9" * 400 + "}", "[" * 100_000]:
            with self.subTest(text[:20]), self.assertRaises(ValueError):
                digest("a", text)
