"""The decision of which contract a family belongs to."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.meaning import Meaning, declared, lines_of, may_sign, moved_name, with_marks
from shrinkship_registry.publishing.contract_matching import Established, match_contract
from tests.families import CONTRACT

words = st.lists(st.text("aé \x85\u2028\x0b\x0c\x1c", min_size=1), min_size=1)
lists = st.sampled_from([("a", "b"), ("b", "a"), ("a", "c")])
names = st.sampled_from([(), ("x", "y"), ("y", "x"), ("x", "z"), ("z", "x"), ("p", "q")])
meanings = st.builds(Meaning, st.dictionaries(st.sampled_from(["labels", "vocabulary"]), lists), names)


@given(
    words,
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    st.integers(0, 2),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_list_is_the_same_however_it_was_saved(lines, ending, last, encoding):
    data = (ending.join(lines) + ending * last).encode(encoding)
    assert lines_of(File.of_bytes(data), lambda _: data) == tuple(lines)


@given(st.binary())
def test_any_bytes_are_a_list(data):
    assert lines_of(File.of_bytes(data), lambda _: data)


@pytest.mark.parametrize(
    ("old", "new", "moved"),
    [
        ("boxes scores", "scores boxes", "scores"),
        ("boxes scores", "scores other", "scores"),
        ("linear linear_1", "linear_1 linear", "linear_1"),
        ("output_0 output_1", "output_1 output_0", "output_1"),
        ("boxes scores", "boxes logits", None),
        ("boxes scores", "", None),
        ("linear_1 linear_2", "linear_2 linear_3", None),
        ("linear linear_1", "linear_1 linear_2", None),
        ("41 42", "42 43", None),
    ],
)
def test_only_a_name_in_another_place_has_moved(old, new, moved):
    assert moved_name(tuple(old.split()), tuple(new.split())) == moved


def established(contract, releases):
    found = {kind: (1, lines) for each in releases for kind, lines in each.lists.items()}
    return Established(
        contract, found, dict.fromkeys(releases[-1].lists, 1), {each.ordered_names: 1 for each in releases}
    )


@given(st.lists(st.tuples(meanings, st.booleans()), max_size=8))
def test_no_history_puts_two_meanings_under_one_contract(publications):
    contracts = {}
    for meaning, allowed in publications:
        earlier = [established(*each) for each in contracts.items()]
        try:
            contract = match_contract(CONTRACT, meaning, earlier, allowed or not contracts)
        except InputError:
            assert not allowed
            continue
        assert may_sign(contract, CONTRACT, meaning)
        assert contract in contracts or allowed or contract == CONTRACT
        for before in contracts.setdefault(contract, []):
            assert before.lists.items() <= meaning.lists.items()
            assert not moved_name(before.ordered_names, meaning.ordered_names)
        contracts[contract].append(meaning)


@given(meanings, st.text())
def test_a_publisher_signs_only_marks_of_its_own_lists(meaning, text):
    own = replace(CONTRACT, meaning=text)
    marked = with_marks(own, meaning, ["labels", "outputs"])
    assert declared(marked) == own
    assert may_sign(marked, own, meaning)
    assert not may_sign(marked, own, Meaning({"labels": ("other",)}))
    assert not may_sign(replace(marked, meaning=f"other{marked.meaning}"), own, meaning)
