"""Read a model's reply about a user's own marked file, which may be in any language."""

from device_agents.languages import clip
from device_agents.records import Harness
from mutators.edits import Unusable, apply_edits
from mutators.replies import MAX_REPLY_CHARS, Reading, normalise, note_in
from mutators.reply_parts import split_thought, take_apart


def read_marked_reply(text: str, parent: str, harness: Harness, truncated: bool) -> Reading:
    """Never raises. What changes anything outside the markers is a complaint."""
    if truncated or len(text) > MAX_REPLY_CHARS:
        return Reading(None, complaint="The reply was too long. Think less, and send a few short edits.")
    answer, note = split_thought(normalise(text))[1], ""
    if not harness.trespass(answer):
        return Reading(answer.rstrip("\n") + "\n")
    try:
        parts = take_apart(answer)
        note = note_in(parts.prose, fallback=True)
        if parts.edits:
            source = apply_edits(parent, parts.edits)
        elif parts.blocks:
            source = harness.filled_with(parent, parts.blocks[-1].text)
        else:
            raise Unusable("The reply holds neither edits nor a fenced block.")
    except Unusable as unusable:
        return Reading(None, note, clip(str(unusable), 2600))
    trespass = harness.trespass(source)
    return Reading(None, note, f"The reply was refused: {trespass}") if trespass else Reading(source, note)
