import os
import re
import sys

import pytest

from phoenix._cli.flag_definitions import FLAGS
from phoenix._cli.options import Options, parse_options
from phoenix._runtime.host.cores import usable_cores

SETTINGS = [
    ("--peers", "7", 7),
    ("--job-file", "job.json", "job.json"),
    ("--join", "node7:7400", "node7:7400"),
    ("--no-rerun", None, True),
    ("--listen", "[::1]:7400", ("::1", 7400)),
    ("--advertise", "node7", ("node7", 0)),
    ("--min-peers", "9", 9),
    ("--grace", "0.5", 0.5),
    ("--weight", "2.5", 2.5),
    ("--leave-status", "3", 3),
    ("--no-pickle", None, True),
    ("--allow-pickle", None, True),
    ("--tag-output", None, True),
    ("--recover", None, True),
    ("--checkpoint-every", "2", 2),
    ("--checkpoint-dir", "saved", "saved"),
    ("--resume", None, True),
    ("--allow-changed", None, True),
    ("--no-tls", None, True),
    ("--dead-after", "5", 5),
    ("--evict-after", "90", 90),
    ("--mpi4py", None, True),
    ("--profile", None, True),
    ("--trace", "t.json", "t.json"),
    ("--metrics", "9100", ("127.0.0.1", 9100)),
    ("--verbose", None, 1),
]


def variable_of(flag):
    return "PHOENIX_" + flag[2:].replace("-", "_").upper()


@pytest.mark.parametrize(("flag", "text", "value"), SETTINGS)
def test_a_flag_and_its_variable_mean_the_same(flag, text, value):
    base = {"PHOENIX_LISTEN": "0.0.0.0"}
    if flag in ("--checkpoint-every", "--resume", "--allow-changed"):
        base["PHOENIX_CHECKPOINT_DIR"] = "saved"
    if flag == "--allow-changed":
        base["PHOENIX_RESUME"] = "1"
    by_flag = parse_options([flag, *filter(None, [text]), "p.py"], base)
    assert getattr(by_flag, flag[2:].replace("-", "_")) == value
    assert parse_options(["p.py"], base | {variable_of(flag): text or "1"}) == by_flag


def test_the_interval_auto_is_the_default_and_overrides_a_variable():
    variables = {"PHOENIX_CHECKPOINT_EVERY": "5"}
    chosen = parse_options(["--recover", "--checkpoint-every", "auto", "p.py"], variables)
    assert chosen == parse_options(["--recover", "p.py"], {})


def test_help_names_every_flag_with_its_variable(capsys):
    with pytest.raises(SystemExit) as exited:
        parse_options(["--help"], {})
    assert exited.value.code == 0
    text = capsys.readouterr().out
    flags = re.findall(r"^  (?:-[nvx].*?, )?(--[a-z4-]+)", text, re.M)
    assert sorted(flags) == sorted(flag.spelling for flag in FLAGS)
    assert {flag for flag, _, _ in SETTINGS} <= set(flags)
    assert all(f"[{variable_of(flag)}]" in text for flag in flags)


def test_help_puts_each_flag_under_a_heading(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--help"], {})
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.M))
    assert re.findall(r"--[a-z-]+", sections["options"]) == ["--help"]
    assert "\n  --resume" in sections["checkpoints"]
    assert "\n  --hostfile" in sections["hosts and cores"]
    assert "\n  -O " in sections["for the peers' Python"]


@pytest.mark.parametrize(
    ("words", "flags", "command"),
    [
        ("-m pkg.main -n 5 -m x -O", "", "-m pkg.main -n 5 -m x -O"),
        ("-OO -W error -Xdev -v p.py -B", "-O -O -Werror -Xdev", "p.py -B"),
        ("-uBm pkg", "-u -B", "-m pkg"),
        ("python p.py -O", "", "p.py -O"),
        ("-O python3 -Ov -W ignore -IXutf8 p.py", "-O -v -Wignore -I -Xutf8", "p.py"),
        ("python -Bmpkg -n 5", "-B", "-m pkg -n 5"),
        ("python -- -odd.py", "", "-odd.py"),
        ("--mpi4py python -m mpi4py p.py a", "", "p.py a"),
        ("--mpi4py -m mpi4py -m pkg", "", "-m pkg"),
    ],
)
def test_pythons_own_flags_are_told_from_the_launchers_and_the_programs(words, flags, command):
    environment = {"PATH": os.path.dirname(sys.executable)}
    options = parse_options(["-n", "2", *words.split()], environment)
    assert (options.peers, options.interpreter_flags) == (2, flags.split())
    assert options.command == command.split()


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        ("python -O -W error -m phoenix run", ["-O", "-Werror"]),
        ("python -OO -I -mphoenix run", ["-O", "-O", "-E", "-s"]),
        ("python -sP /usr/bin/phoenix-run", ["-O"]),
    ],
)
def test_peers_get_the_flags_that_the_user_gave_the_launchers_python(start, flags, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", [*start.split(), "-O", "p.py"])
    assert parse_options(["-O", "p.py"], {}).interpreter_flags == flags


def test_the_python_of_another_environment_is_refused(tmp_path, capsys):
    (tmp_path / "python").symlink_to(sys.executable)
    with pytest.raises(SystemExit):
        parse_options(["python", "p.py"], {"PATH": str(tmp_path)})
    assert f"python is {tmp_path}/python, but peers use" in capsys.readouterr().err


def test_the_flags_for_other_hosts_and_their_variables_mean_the_same():
    settings = {"--hosts": "a:2,b", "--map-by": "cyclic", "--ssh": "ssh -F 'my config'"}
    settings |= {"--remote-python": "py", "--remote-dir": "d", "--bind-to": "core"}
    words = [f"{flag}={text}" for flag, text in settings.items()]
    options = parse_options([*words, "-x", "A", "-x", "B=2", "p.py"], {"A": "1"})
    assert (options.peers, options.peer_hosts) == (3, ["a", "b", "a"])
    assert (options.ssh, options.export) == (["ssh", "-F", "my config"], {"A": "1", "B": "2"})
    environment = {variable_of(flag): text for flag, text in settings.items()}
    assert parse_options(["p.py"], environment | {"PHOENIX_EXPORT": "A,B=2", "A": "1"}) == options


def test_defaults():
    assert parse_options(["p.py"], {}) == Options(usable_cores(), ["p.py"], grace=25)
    assert parse_options(["--join", "job.json"], {}).peers == 1


def test_flags_override_variables_and_empty_variables_are_unset():
    environment = {"PHOENIX_PEERS": "junk", "PHOENIX_JOB_FILE": "a.json", "PHOENIX_GRACE": ""}
    options = parse_options(["-n", "3", "--join", "b.json"], environment)
    assert options == Options(3, join="b.json")


def test_all_that_follows_the_program_is_its_own():
    command = ["p.py", "-n", "5", "--", "--help", "", "a b"]
    assert parse_options(["-n", "2", *command], {}) == Options(2, command)
    assert parse_options(["--", "-odd.py"], {}).command == ["-odd.py"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "give a PROGRAM"),
        ("-n 0 p.py", "--peers: '0' is not a whole number"),
        ("-n two p.py", "--peers: 'two' is not a whole number"),
        ("--grace nan p.py", "--grace: 'nan' is not a number above 0"),
        ("--weight 0 p.py", "--weight: '0' is not a number above 0"),
        ("--listen ::1:7400 p.py", "goes in brackets"),
        ("--listen 7400 p.py", "is not HOST:PORT"),
        ("--listen a..b:1 p.py", "is not a host name"),
        ("--listen host:70000 p.py", "not a number from 0 to 65535"),
        ("-n 3 --listen host:65534 p.py", "3 ports from 65534 go past 65535"),
        ("--advertise host p.py", "--advertise needs --listen"),
        ("--listen :1 --advertise :1 p.py", "a host that others can dial"),
        ("-n 2 --min-peers 3 p.py", "would wait for ever"),
        ("--join a --job-file b p.py", "not both"),
        ("--resume p.py", "--resume needs --checkpoint-dir"),
        ("--checkpoint-every 5 p.py", "needs --recover or --checkpoint-dir"),
        ("--recover --checkpoint-every often p.py", "not a number above 0, nor auto"),
        ("--mpi4py --ranks 4 p.py", "--ranks needs --mpi4py, with --recover"),
        ("--recover --ranks 4 p.py", "--ranks needs --mpi4py"),
        ("--mpi4py --recover --no-pickle p.py", "leave out --no-pickle"),
        ("--mpi4py --checkpoint-dir d --profile p.py", "do not see the ranks"),
        ("--metrics node7 p.py", "is not PORT or HOST:PORT"),
        ("--hosts a --hostfile /dev/null p.py", "names no host"),
        ("--hosts=-oX p.py", "is not [USER@]HOST"),
        ("--map-by cyclic p.py", "--map-by needs --hosts"),
        ("--hosts a --map-by node p.py", "is not block or cyclic"),
        ("--hosts a,b --listen :1 --advertise a p.py", "names one host"),
        ("-x UNSET p.py", "UNSET is not set here"),
        ("--discover peers p.py", "is not NAME:PORT"),
        ("--discover peers:7400 --listen :7400 p.py", "a port of its own"),
        ("--discover peers:7400 --job-file j p.py", "not both"),
        ("-m", "-m needs the name of a module"),
        ("python2.1 p.py", "python2.1 is not found"),
        (f"{sys.executable} -O", "give a PROGRAM for Python"),
        (f"{sys.executable} -c pass", "peers cannot run `python -c`"),
        (f"{sys.executable} -", "peers cannot run `python -`"),
        ("--peer 2 p.py", "unrecognized arguments: --peer"),
    ],
)
def test_a_wrong_command_is_explained(words, complaint, capsys):
    with pytest.raises(SystemExit) as exited:
        parse_options(words.split(), {})
    assert exited.value.code == 2
    assert complaint in capsys.readouterr().err


def test_a_wrong_variable_is_named(capsys):
    with pytest.raises(SystemExit):
        parse_options(["p.py"], {"PHOENIX_ALLOW_PICKLE": "perhaps"})
    assert "PHOENIX_ALLOW_PICKLE: 'perhaps' is neither 1 nor 0" in capsys.readouterr().err


def test_the_habit_of_mpirun_is_pointed_to_n(capsys):
    with pytest.raises(SystemExit):
        parse_options(["-np", "2", "p.py"], {})
    assert "write -n" in capsys.readouterr().err
