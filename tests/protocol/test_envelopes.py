import ctypes

from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.ledger import Notice
from mpiunlearn.protocol.messages import SMALL_ENVELOPE, Bye, Frame, Message, Ping, bundles, seal, unseal


def test_bundles_keep_the_order_and_the_alignment_and_leave_large_frames_alone():
    bodies = [Ping(3), Notice(EventType.CRASH, 7, 0, 2, 5, 1, b"odd"), Frame(4, tensors=b"abcd" * 3, cache=b"x")]
    bodies += [Frame(5, tensors=bytes(SMALL_ENVELOPE)), Bye(False), Frame(6, tensors=b"last")]
    sent = [(sender, list(range(sender + 1)), Message(1, body)) for sender, body in enumerate(bodies)]
    envelopes = [seal(*each) for each in sent]
    joined = list(bundles(envelopes))
    assert len(joined) == 3 and joined[1] is envelopes[3]
    received = [envelope for bundle in joined for envelope in unseal(bytearray(bundle))]
    assert received == sent
    frames = [message.body for _, _, message in received if isinstance(message.body, Frame)]
    assert [ctypes.addressof(ctypes.c_char.from_buffer(frame.tensors)) % 8 for frame in frames] == [0, 0, 0]
