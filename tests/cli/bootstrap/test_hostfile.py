import pytest

from phoenix._cli.bootstrap.hostfile import HostEntry, parse_hosts, place_peers, read_hostfile

OPEN_MPI = "# ours\na slots=2 max_slots=3\n\n  me@b\tslots = 4  # big\nc\n"
MPICH = "a:2\nb:4 user=me\nc\n"


@pytest.mark.parametrize("text", [OPEN_MPI, MPICH, MPICH.replace("\n", "\r\n").rstrip()])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_forms_of_hostfile_are_read_however_they_were_saved(text, encoding, tmp_path):
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    entries = read_hostfile(tmp_path / "hosts")
    assert [(entry.host, entry.slots) for entry in entries] == [("a", 2), ("me@b", 4), ("c", 1)]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("b 4", "cannot use '4'"),
        ("b port=2222", "ssh's configuration"),
        ("b slots=0", "not from 1 to"),
        ("b:2 slots=3", "given twice"),
        ("b slots=3 max-slots=2", "more slots than"),
        ("b,c", "is not"),
        ("b user=-oX", "is not"),
    ],
)
def test_a_bad_line_is_named(line, complaint, tmp_path):
    (tmp_path / "hosts").write_text(f"a\n{line}\n")
    with pytest.raises(ValueError, match=f"line 2: .*{complaint}"):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    "text", ["-oProxyCommand=x", "-F@a", "me@-v", "a b", "a;b", "$(x)", "a,,b", "a:", "[::1%`x`]"]
)
def test_a_host_cannot_be_an_option_or_a_command(text):
    with pytest.raises(ValueError):
        parse_hosts(text)


def test_ipv6_hosts():
    assert parse_hosts("[::1]:2, ::1,me@[::1]") == [
        HostEntry("::1", 2),
        HostEntry("::1"),
        HostEntry("me@::1"),
    ]


@pytest.mark.parametrize(
    ("hosts", "peers", "block", "cyclic"),
    [
        ("a:2,b:4", None, "aabbbb", "ababbb"),
        ("a:2,b:4", 3, "aab", "aba"),
        ("a,b", 5, "aaabb", "ababa"),
        ("a,a,b,a", None, "aaba", "abaa"),
    ],
)
def test_mapping(hosts, peers, block, cyclic):
    placed = ["".join(place_peers(parse_hosts(hosts), peers, turns)) for turns in (False, True)]
    assert placed == [block, cyclic]


def test_max_slots_is_never_passed():
    assert place_peers([HostEntry("a", 1, 2), HostEntry("b")], 6, False) == list("aabbbb")
    with pytest.raises(ValueError, match="3 peers are more than the 2"):
        place_peers([HostEntry("a", 1, 2)], 3, False)
