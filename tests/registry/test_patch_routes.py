import math

from hypothesis import given
from hypothesis import strategies as st

from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.offer import Patch
from shrinkship_registry.releases.patch_routes import MAX_STOPS, cheapest_routes

FILES = st.sampled_from("abcdet")


@given(st.dictionaries(st.tuples(FILES, FILES), st.integers(1, 60)), st.integers(1, 100))
def test_each_file_gets_its_cheapest_route_unless_the_full_download_is_as_cheap(edges, full):
    patches = [Patch(base, File(target, 1), File("p", size), 1) for (base, target), size in edges.items()]
    patches += [Patch(EMPTY.sha256, File("t", 1), File("p", full), 1), Patch(EMPTY.sha256, File("a", 1), EMPTY, 1)]
    best = dict.fromkeys("abcde", math.inf) | {"t": 0}
    for _ in best:
        for (base, target), size in edges.items():
            best[base] = min(best[base], best[target] + size)

    routes = cheapest_routes("t", patches)
    steps = {patch.base: patch for patch in routes}
    assert len(steps) == len(routes)
    assert steps.pop(EMPTY.sha256).file.size == full
    assert steps.keys() == {file for file in "abcde" if best[file] < full}
    assert all(best[base] == step.file.size + best[step.target.sha256] for base, step in steps.items())


def test_a_long_past_does_not_grow_the_offer_and_a_bundled_release_keeps_its_patch():
    patches = [Patch(str(number), File(str(number + 1), 1), File("p", 10), 1) for number in range(1000)]
    patches += [Patch(base, File("1000", 1), File("p", size), 1) for base, size in (("0", 9000), (EMPTY.sha256, 10**6))]
    bases = {patch.base for patch in cheapest_routes("1000", patches)}
    assert bases == {EMPTY.sha256, "0", *map(str, range(1000 - MAX_STOPS, 1000))}
