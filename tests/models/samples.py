"""Seeded inputs like those that each real model meets in use.

Each `*_inputs` function takes the model's folder, a random generator and the parts of a size.
"""

import json
from pathlib import Path

import numpy as np

SENTENCES = (
    "The ferry to the island leaves at half past seven, unless the fog is too thick.",
    "How do I reset my password?",
    "Whisk three eggs with 200 g of sugar, then fold in the flour and a pinch of salt.",
    "Quarterly revenue rose by 4.2%, driven mostly by subscriptions in Europe.",
    "She tuned the old piano while the rain drummed on the conservatory roof.",
    "Mitochondria turn the energy in food into a form that the cell can spend.",
    "Thanks!",
    "The café on Müller Street doesn't open on Sundays, so we walked to the harbour instead.",
)
PHONEMES = (
    "ðə fˈɛɹi tə ði ˈaɪlənd lˈiːvz æt hˈæf pˈæst sˈɛvən.",  # noqa: RUF001
    "hˌaʊ dˈuː aɪ ɹiːsˈɛt maɪ pˈæswɜːd?",  # noqa: RUF001
    "ʃiː tˈuːnd ði ˈoʊld piˈænoʊ wˌaɪl ðə ɹˈeɪn fˈɛl.",  # noqa: RUF001
)
SAMPLE_RATE = 16_000


def passage(rng, length, sentences=SENTENCES):
    """Sentences in a random order, more than `length` words or letters of them."""
    return " ".join(rng.choice(sentences, length + 1))


def tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def picture(rng, side):
    """Shaded, overlapping discs with some grain, in [0, 1] and channels first."""
    y, x = np.mgrid[:side, :side] / side
    image = rng.random((3, 1, 1)) * y + rng.random((3, 1, 1)) * (1 - y)
    for centre_x, centre_y, radius in rng.random((12, 3)) * (1, 1, 0.3):
        distance = np.hypot(x - centre_x, y - centre_y)
        image = np.where(distance < radius, rng.random((3, 1, 1)) * (1 - distance), image)
    return np.clip(image + rng.normal(0, 0.02, image.shape), 0, 1)


def speech(rng, samples, rate=SAMPLE_RATE):
    """A voice with a wandering pitch that says four vowels a second, over quiet noise."""
    time = np.arange(samples) / rate
    pitch = rng.uniform(100, 200) * (1 + 0.15 * np.sin(5 * time + rng.uniform(0, 6)))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    syllable = (4 * time + 0.4).astype(int)
    vowels = rng.uniform((300, 900, 2300), (800, 2200, 3000), (syllable[-1] + 1, 3))
    formants = vowels[syllable].T
    voice = sum(
        np.sin(k * phase) / k * (1 / (1 + ((k * pitch - formants) / 90) ** 2)).sum(axis=0)
        for k in range(1, 18)
    )
    loudness = np.sin(np.pi * (4 * time + 0.4)) ** 2
    return (0.5 * voice * loudness + rng.normal(0, 0.002, samples)).astype(np.float32)


def sentence_inputs(folder, rng, batch, length):
    """One row that fills `length`, then single sentences with padding."""
    encoder = tokenizer(folder)
    encoder.enable_truncation(length)
    encoder.enable_padding(length=length)
    texts = [passage(rng, length), *map(str, rng.choice(SENTENCES, batch - 1))]
    rows = [encoder.encode(text) for text in texts]
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def image_inputs(folder, rng, batch):
    pictures = np.stack([picture(rng, 224) for _ in range(batch)])
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return {"pixel_values": ((pictures - mean) / deviation).astype(np.float32)}


def whisper_inputs(folder, rng, batch, seconds):
    from transformers import WhisperFeatureExtractor

    clips = [speech(rng, seconds * SAMPLE_RATE) for _ in range(batch)]
    features = WhisperFeatureExtractor()(clips, sampling_rate=SAMPLE_RATE, return_tensors="np")
    return {"input_features": np.ascontiguousarray(features["input_features"], np.float32)}


def prompt_inputs(folder, rng, batch, length):
    """The first step of generation: `length` tokens and an empty KV cache."""
    encoder = tokenizer(folder)
    ids = [encoder.encode(passage(rng, length)).ids[:length] for _ in range(batch)]
    cache = {
        f"past_key_values.{layer}.{part}": np.zeros((batch, 3, 0, 64), np.float32)
        for layer in range(30)
        for part in ("key", "value")
    }
    mask = np.ones((batch, length), np.int64)
    return {"input_ids": np.array(ids, np.int64), "attention_mask": mask, **cache}


def silero_inputs(folder, rng, batch, rate):
    """One 32 ms frame with its 4 ms of context, midway through a recording."""
    return {
        "input": np.stack([speech(rng, rate * 36 // 1000, rate) for _ in range(batch)]),
        "state": rng.normal(0, 0.1, (2, batch, 128)).astype(np.float32),
        "sr": np.array(rate, np.int64),
    }


def silero_sequence_inputs(folder, rng, frames):
    windows = np.lib.stride_tricks.sliding_window_view(speech(rng, frames * 512 + 64), 576)
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": windows[::512].copy(), "h": state, "c": state.copy()}


def file_inputs(folder, rng, batch):
    """The first and last kilobyte of some text and binary files, padded with 256."""
    kinds = (
        lambda: Path(json.__file__).read_bytes(),
        lambda: passage(rng, 60).encode(),
        lambda: json.dumps({"notes": SENTENCES, "scores": rng.random(8).tolist()}).encode(),
        lambda: rng.bytes(4096),
    )
    rows = np.full((batch, 2048), 256, np.int32)
    for index, row in enumerate(rows):
        content = np.frombuffer(kinds[index % len(kinds)](), np.uint8)
        kept = min(len(content), 1024)
        row[:kept], row[-kept:] = content[:kept], content[-kept:]
    return {"bytes": rows}


def piper_inputs(folder, rng, length):
    """`length` phonemes, with both noise scales at zero so that the audio repeats."""
    table = json.loads((folder / "voice.json").read_bytes())["phoneme_id_map"]
    spoken = "^_" + "_".join(passage(rng, length, PHONEMES)[:length]) + "_$"
    ids = [table[phoneme][0] for phoneme in spoken]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro_inputs(folder, rng, length):
    """`length` phonemes in a random voice, whose waveform peaks far above a trained voice's."""
    table = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    spoken = "$" + passage(rng, length, PHONEMES)[:length] + "$"
    return {
        "input_ids": np.array([[table[phoneme] for phoneme in spoken]], np.int64),
        "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
