"""With keys on, a job belongs to the namespace that signed it."""

import pytest

from rankwatch.batches import Batch, Origin
from rankwatch.errors import FormatError, SettingsError
from rankwatch.settings import Settings
from rankwatch.signing import Key, Verifier, owned_by
from rankwatch.wire import BATCHES

SECRET = "sixteen characters, and more"
ALICE = Key.derive(SECRET, "alice")


def received(message, **settings):
    signer = Verifier(Settings(signing_secret=SECRET, **settings)).signer(message)
    batch = BATCHES.decode(message)
    return (owned_by(batch, signer) if signer else batch).job


def frame(job, namespace=None):
    return BATCHES.encode(Batch(job, "host", origin=Origin(namespace=namespace)))


@pytest.mark.parametrize("job", ["train", "alice/train"])
def test_a_job_belongs_to_its_signer(job):
    key = Key.of_producer(Settings(signing_key=ALICE.text() + "\n"))
    assert received(key.sign(frame(job))) == "alice/train"


def test_a_producer_that_holds_the_secret_signs_for_all():
    key = Key.of_producer(Settings(signing_secret=SECRET))
    assert received(key.sign(frame("bob/train", "bob"))) == "bob/train"


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (frame("bob/train"), "not signed"),
        (ALICE.sign(frame("bob/train")), "job of another"),
        (ALICE.sign(frame("train", "bob")), "job of another"),
        (Key("bob", ALICE.material).sign(frame("bob/train")), "signature is wrong"),
        (Key("*", ALICE.material).sign(frame("bob/train")), "signature is wrong"),
        (Key.derive("another secret, as long", "bob").sign(frame("bob/t")), "signature is wrong"),
        (frame("bob/train") + ALICE.sign(frame("train"))[-26:], "signature is wrong"),
        (b"\xffRWS1", "signature is wrong"),
    ],
)
def test_forgeries_are_refused(message, reason):
    with pytest.raises(FormatError, match=reason):
        received(message)


def test_old_and_new_work_together_while_keys_are_being_turned_on():
    assert received(frame("bob/train"), allow_unsigned=True) == "bob/train"
    assert BATCHES.decode(ALICE.sign(frame("alice/train"))).job == "alice/train"
    with pytest.raises(FormatError):
        received(ALICE.sign(frame("bob/train")), allow_unsigned=True)


@pytest.mark.parametrize("given", [{"signing_key": "alice:real"}, {"signing_secret": "real"}])
def test_a_bad_key_is_refused_without_being_shown(given):
    with pytest.raises(SettingsError) as caught:
        Key.of_producer(Settings(**given))
    assert "real" not in str(caught.value)
    assert ALICE.material.hex() not in repr(ALICE)


@pytest.mark.parametrize("given", [{"job": "bob/train"}, {"job": "/train"}, {"namespace": "bob"}])
def test_a_producer_refuses_a_key_that_cannot_sign_for_its_job(given):
    with pytest.raises(SettingsError, match="signs for the namespace alice"):
        Key.of_producer(Settings(signing_key=ALICE.text(), **given))
    assert Key.of_producer(Settings(signing_key=Key.derive(SECRET, "*").text(), **given))


@pytest.mark.parametrize(
    "given", [{"job": "alice/a/b"}, {"job": "bob"}, {"namespace": "alice"}, {"namespace": "$(NS)"}]
)
def test_a_producer_takes_a_key_that_fits(given):
    assert Key.of_producer(Settings(signing_key=ALICE.text(), **given)) == ALICE
