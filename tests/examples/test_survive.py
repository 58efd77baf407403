import re

import pytest

from tests.support.jobs import EXAMPLES


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_waves_end_the_same_after_two_kills_and_a_join(jobs):
    story = jobs.python(EXAMPLES / "survive.py", timeout_s=280).stdout
    hosts = [set(re.findall(r"on peer (\d+)", line)) for line in story.splitlines()]
    assert list(filter(None, hosts)) == [{"0", "1"}, {"0", "1"}, {"0", "1", "2"}, {"1", "2"}], story
    disturbed, undisturbed = re.findall(r"checksum (\w+)", story)
    assert disturbed == undisturbed
    assert story.endswith("are the same, byte for byte.\n"), story
