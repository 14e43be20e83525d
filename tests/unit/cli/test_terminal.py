import json

from pydantic import BaseModel

from dualplane.cli.terminal import report_reply


class Reply(BaseModel):
    user: str


def test_unprintable_characters_are_escaped_in_text_and_keep_json_valid(capsys):
    reply = Reply(user="Ann\xa0Lee")
    report_reply(reply, reply.user, as_json=False)
    assert capsys.readouterr().out == "Ann\\xa0Lee\n"
    report_reply(reply, reply.user, as_json=True)
    assert json.loads(capsys.readouterr().out) == {"user": "Ann\xa0Lee"}
