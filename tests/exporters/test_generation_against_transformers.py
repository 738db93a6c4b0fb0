"""Sampling and chat templates, against transformers."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from benday.generation.chat import ChatTemplate
from benday.generation.sampling import Sampler
from text_folders import TEMPLATE, byte_tokenizer


def probabilities(logits, tokens, temperature, top_k, top_p, penalty):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
    ]
    scores = torch.tensor(logits[None], dtype=torch.float64)
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([tokens]), scores)
    return scores.softmax(1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    list(itertools.product([0.6, 1.7], [None, 1, 12], [0.3, 0.9, 1.0], [0.7, 1.0, 1.6])),
    ids=str,
)
def test_tokens_have_transformers_probabilities(settings):
    logits = np.random.default_rng(0).normal(-2, 2, 60).astype(np.float32)
    prompt, draws = [*np.argsort(logits)[-9::2].tolist(), 3, 3], 400
    counts = np.zeros(len(logits))
    for draw in range(draws):
        sampler = Sampler(prompt, *settings, seed=0)
        # Evenly spaced draws give each token its share, to within one of them.
        sampler._uniform = lambda draw=draw: (draw + 0.5) / draws
        counts[sampler.choose(logits.copy())] += 1
    expected = probabilities(logits, prompt, *settings)
    np.testing.assert_allclose(counts, expected * draws, atol=1.001)
    assert not counts[expected == 0].any()


def test_greedy_tokens_are_penalized_as_in_transformers():
    logits = np.random.default_rng(0).normal(-2, 2, 60).astype(np.float32)
    tokens = [int(logits.argmax())]
    sampler = Sampler(tokens, repetition_penalty=9.0)
    for _ in range(20):
        expected = probabilities(logits, tokens, 1.0, None, 1.0, 9.0).argmax()
        tokens.append(sampler.choose(logits.copy()))
        assert tokens[-1] == expected


@pytest.mark.parametrize(
    "source",
    [
        TEMPLATE,
        """{{- bos_token }}
        {% set seen = namespace(count=0) %}
        {% for message in messages %}
            {% if message.role == 'system' %}{% continue %}{% endif %}
            {% set seen.count = seen.count + 1 %}
            {% generation %}{{ message.content.strip() }}{% endgeneration %}
            {{ message | tojson }} {{ message | tojson(indent=2) }}
        {% endfor %}
        {{ seen.count }} {{ tools is none }} {{ strftime_now('%Y') | length }} {{ pad_token }}\n""",
    ],
)
def test_templates_render_as_in_transformers(tmp_path, source):
    peer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="<stop>", chat_template=source
    )
    peer.save_pretrained(tmp_path)
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f" <{role}> & 'é' {{{{ 1 }}}}\n"} for role in roles]
    expected = peer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert ChatTemplate(tmp_path).render(messages) == expected
