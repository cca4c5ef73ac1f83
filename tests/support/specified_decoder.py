"""A chunk decoder that follows `docs/snapshot-format.md`, and shares no code with snugfit."""

import io
import itertools


def decode(stored, reference):
    """`reference` is zeros if the chunk has none."""
    if stored[0] == 0:
        return stored[1:]
    stream = io.BytesIO(stored)

    def number():
        byte = stream.read(1)[0]
        return byte if byte < 128 else byte - 128 + (number() << 7)

    def unzigzag(value):
        return value // 2 ^ -(value % 2)

    coding, size, shift = number(), number(), number()
    top = 8 * size - 1
    starts = range(0, len(reference), size)
    words = [int.from_bytes(reference[at : at + size], "little") for at in starts]
    drift = [unzigzag(number()) for _ in range(256)] if coding == 3 else None

    coded, runs = [], itertools.cycle((False, True))
    while len(coded) < len(words):
        coded += [next(runs)] * (64 * number())
    state_bits, weights, key = number(), {}, -1
    for _ in range(number()):
        key += number() + 1
        weights[key] = number()
    tables = [_table(weights, context, state_bits) for context in range(16)]

    digits = iter([byte >> place & 1 for byte in stream.read() for place in range(8)])

    def take(count):
        return sum(next(digits) << place for place in range(count))

    while not take(1):
        pass
    states = [take(state_bits) for _ in range(4)]
    for turn, index in enumerate(itertools.compress(range(len(words)), coded)):
        old = words[index]
        context = old >> shift & 15 if coding > 1 and shift else 0
        symbol, rank = tables[context][states[turn % 4]]
        count = state_bits + 1 - rank.bit_length()
        states[turn % 4] = (rank << count) - 2**state_bits + take(count)
        if coding == 1:
            raw = top - 7 - shift
            code = (symbol << raw | take(raw)) if symbol > 1 else take(raw + 1) if symbol else 0
            words[index] = code >> 1 << shift | (code & 1) << top
        else:
            raw = max(symbol % 128 // 2 - 1, 0)
            change = unzigzag((symbol % 128 - 2 * raw) << raw | take(raw))
            change += drift[old >> (shift - 8) & 255] if drift else 0
            words[index] = (old + change + (symbol // 128 << top)) % 2 ** (top + 1)
    assert states == [0] * 4
    assert next(digits, None) is None
    return b"".join(word.to_bytes(size, "little") for word in words)


def _table(weights, context, state_bits):
    size, own = 2**state_bits, {key % 256: w for key, w in weights.items() if key // 256 == context}
    stride = size * 40503 // 65536 | 1
    symbols = [symbol for symbol, weight in own.items() for _ in range(weight)]
    placed = sorted((turn * stride % size, symbol) for turn, symbol in enumerate(symbols))
    ranks = {symbol: itertools.count(weight) for symbol, weight in own.items()}
    return [(symbol, next(ranks[symbol])) for _, symbol in placed]
