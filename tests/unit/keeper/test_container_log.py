from hypothesis import given, seed
from hypothesis import strategies as st

from cri_shim.keeper.container_log import MAX_RECORD_BYTES, CriLogFormatter, format_timestamp

LENGTHS = [0, 1, 80, *(n * MAX_RECORD_BYTES + d for n in (1, 2) for d in (-1, 0, 1))]
fragments = st.one_of(
    st.binary(max_size=40), st.just(b"\n"), st.sampled_from(LENGTHS).map(lambda n: b"x" * n)
)


def format_chunks(*chunks):
    formatter = CriLogFormatter("stdout")
    return b"".join(
        formatter.format_chunk(chunk, b"T") for chunk in chunks
    ) + formatter.flush_partial_line(b"T")


def test_full_empty_and_unterminated_lines_get_their_tags():
    assert format_chunks(b"a\n\nb") == b"T stdout F a\nT stdout F \nT stdout P b\n"


def test_a_line_of_exactly_the_limit_is_one_record():
    line = b"x" * MAX_RECORD_BYTES
    assert format_chunks(line, b"\n") == b"T stdout F " + line + b"\n"
    assert format_chunks(line + b"y\n") == b"T stdout P " + line + b"\nT stdout F y\n"


def test_timestamps_keep_every_digit():
    assert format_timestamp(1_700_000_000_000_000_050) == b"2023-11-14T22:13:20.000000050Z"


@seed(1)
@given(st.lists(fragments, max_size=12).map(b"".join), st.data())
def test_records_contain_the_input_and_do_not_depend_on_chunk_boundaries(content, data):
    split_offsets = sorted(data.draw(st.lists(st.integers(0, len(content)), max_size=8)))
    formatted = format_chunks(
        *(content[a:b] for a, b in zip([0, *split_offsets], [*split_offsets, None], strict=True))
    )
    assert formatted == format_chunks(content)
    records = [line.split(b" ", 3) for line in formatted.split(b"\n")[:-1]]
    assert all(len(text) <= MAX_RECORD_BYTES for *_, text in records)
    assert b"".join(text + b"\n" * (tag == b"F") for _, _, tag, text in records) == content
