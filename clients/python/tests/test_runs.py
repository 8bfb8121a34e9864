"""Fresh runs, their input, and the bounds on their time and output."""

import asyncio
import hashlib
import io
import itertools
import queue
import random
import uuid

import anyio
import pytest

import isoexec
from gateway_process import wait_until

DATA = random.Random(1).randbytes(9 << 20)


def test_fresh_argv_and_user(session):
    session.run("export KEPT=1")
    assert session.run("echo ${KEPT-unset}", fresh=True).stdout == "unset\n"
    assert session.run(argv=["printf", "%s|", "$KEPT", "a b"]).stdout == "$KEPT|a b|"
    assert session.run("id -un", user="daemon", cwd="/").stdout == "daemon\n"
    for arguments in [{}, {"code": "true", "argv": ["true"]}]:
        with pytest.raises(TypeError, match="code or argv"):
            session.run(**arguments)


def test_time_and_output_are_bounded(session):
    assert session.run("sleep 100", timeout=0.1).reason == "timeout"
    result = session.run("seq 100000; exit 3", max_output_bytes=8)
    assert (result.stdout, result.truncated, result.exit_code) == ("1\n2\n3\n4\n", True, 3)
    assert not session.run("seq 4", max_output_bytes=8).truncated


def test_input_of_every_kind_arrives_whole(session):
    lines = [f"{number}\n" for number in range(50_000)]
    for stdin, sent in [
        ("naïve", "naïve".encode()),
        (b"", b""),
        (b"\xff\0", b"\xff\0"),
        (DATA, DATA),
        (io.BytesIO(DATA), DATA),
        (io.StringIO("text"), b"text"),
        (iter(lines), "".join(lines).encode()),
        (iter([b"", b"after nothing"]), b"after nothing"),
    ]:
        assert session.run("md5sum", stdin=stdin).stdout.split()[0] == hashlib.md5(sent).hexdigest()


def test_input_is_sent_while_output_is_read(session):
    answers = queue.Queue()

    def ask():
        for question in ["one\n", "two\n"]:
            yield question
            assert answers.get(timeout=30).text == question

    assert session.run("cat", stdin=ask(), on_output=answers.put).stdout == "one\ntwo\n"
    text = "line\n" * (1 << 20)
    assert session.run(argv=["cat"], stdin=text).stdout == text


def test_a_program_need_not_read_all_its_input(session):
    assert session.run("head -c 3", stdin=itertools.repeat("y" * 4096)).check().stdout == "yyy"


def test_input_that_fails_kills_the_run_and_is_no_end_of_file(session):
    def failing():
        yield "part"
        raise ZeroDivisionError

    for call in (session.run, session.start):
        with pytest.raises(ZeroDivisionError):
            call("cat && touch finished", stdin=failing())
    assert session.changes() == []


def test_a_half_fed_run_is_not_fed_again(session):
    run_id = session.start("cat", stdin_open=True)
    with pytest.raises(ValueError, match="still being fed"):
        session.run("cat", stdin=iter(["again"]), run_id=run_id)
    run_id = str(uuid.uuid4())
    for _ in range(2):
        assert session.run("cat", stdin=iter(["once"]), run_id=run_id).stdout == "once"


def test_an_async_iterable_is_input(gateway, workspace):
    async def words():
        for word in ["a", b"b"]:
            yield word

    async def main():
        async with isoexec.AsyncClient(gateway.url, gateway.token) as client:
            return await (await client.create(workspace)).run("cat", stdin=words())

    assert asyncio.run(main()).stdout == "ab"


def test_logs_wait_for_more(session):
    run_id = session.start("wc -c; sleep 100", stdin=DATA, stdin_open=True)
    assert session.logs(run_id, wait=0.05).data == b""
    session.send(run_id, "x", close=True)
    assert int(session.logs(run_id, wait=30).data) == len(DATA) + 1


def test_a_prompt_arrives_before_its_line_ends(session):
    heard = queue.SimpleQueue()

    def answer():
        yield heard.get(timeout=30).text.upper() + "\n"

    code = "printf 'name? '; read -r name; echo $name"
    assert session.run(code, stdin=answer(), on_output=heard.put).stdout == "name? NAME?\n"


@pytest.mark.parametrize("most", [None, 2, 3, 4, 5, 7])
def test_output_is_the_same_text_in_pieces_as_in_whole_lines(session, most):
    code = r"for byte in a '\342' '\202' '\254' '\n' '\377' b '\342'; do printf $byte; sleep 0.002; done"
    lines, bound = [], {} if most is None else {"max_output_bytes": most}
    whole = session.run(code, whole_lines=True, on_output=lambda output: lines.append(output.text), **bound)
    assert session.run(code, **bound).stdout == whole.stdout
    assert most or lines == ["a€\n", "\ufffdb\ufffd"]


def test_a_program_is_driven_at_a_terminal(session):
    run_id = session.start("read -s secret; stty size; echo ${#secret}", tty={"rows": 5, "cols": 20})
    session.resize(run_id, 7, 30)
    session.send(run_id, "abc\r")
    wait_until(lambda: session.status(run_id).state == "finished")
    assert session.screen(run_id).endswith("7 30\n3\n")
    for typed in ["abc", iter(["abc"])]:
        assert session.run("wc -c", tty={"rows": 5, "cols": 20}, stdin=typed).stdout == "abc3\r\n"


def test_a_cancelled_scope_of_anyio_kills_the_run_and_deletes_the_session(gateway, workspace):
    async def give_up(client):
        with anyio.CancelScope() as scope:
            async with await client.create(workspace) as session:
                try:
                    await session.run(
                        "echo up; sleep 1000", on_output=lambda _: scope.cancel(), run_id=run_id
                    )
                finally:
                    with anyio.CancelScope(shield=True):
                        reasons.append((await session.status(run_id)).reason)
        return await client.sessions()

    async def main():
        async with isoexec.AsyncClient(gateway.url, gateway.token) as client:
            return await give_up(client)

    run_id, reasons = str(uuid.uuid4()), []
    assert (asyncio.run(main()), reasons) == ([], ["interrupted"])
