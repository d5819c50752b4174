"""The drafters as plain formulas over a whole text: no cache, no tree, and no reading of configs."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from support import TARGET


@functools.cache
def target():
    return AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32).requires_grad_(False)


@functools.cache
def features(tokens, taps):
    """The target's streams after these counts of layers. The last has passed the final norm."""
    streams = target().model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([streams[tap][0] for tap in taps], 1)


@dataclass
class Formulas:
    """Optional parts are applied wherever their tensors exist."""

    tensors: dict
    taps: tuple
    theta: float = 1e6
    head_size: int = 32

    def __post_init__(self):
        shared = {"embed_tokens.weight": target().model.embed_tokens.weight, "lm_head.weight": target().lm_head.weight}
        self.tensors = shared | {name.replace("midlayer", "layers.0"): value for name, value in self.tensors.items()}

    def has(self, module):
        return f"{module}.weight" in self.tensors

    def weight(self, module):
        return self.tensors[f"{module}.weight"].float()

    def linear(self, module, *inputs):
        return torch.cat(inputs, -1) @ self.weight(module).T + self.tensors.get(f"{module}.bias", 0)

    def norm(self, module, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * self.weight(module) if self.has(module) else x

    def rotated(self, x):
        """Of x [heads, positions, head size]."""
        half = self.head_size // 2
        angles = torch.arange(x.shape[1])[:, None] * self.theta ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def layer(self, index, residual, x, visible):
        """The outputs of the last rows of x, which `residual` and `visible` [rows, keys] belong to."""
        name, normed = f"layers.{index}", x[-len(residual) :]
        x = torch.cat([x[: -len(residual)], self.filtered(f"{name}.attention_conv", 0, normed, normed)])
        q, k, v = (
            self.linear(f"{name}.self_attn.{part}_proj", x).unflatten(1, (-1, self.head_size)).transpose(0, 1)
            for part in "qkv"
        )
        q = self.rotated(self.norm(f"{name}.self_attn.q_norm", q))[:, -len(residual) :]
        k = self.rotated(self.norm(f"{name}.self_attn.k_norm", k))
        k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        attended = (q @ k.mT / self.head_size**0.5).where(visible, -torch.inf).softmax(-1) @ v
        output = self.linear(f"{name}.self_attn.o_proj", *attended)
        hidden = residual + self.filtered(f"{name}.attention_conv", 1, output, normed)
        normed = self.norm(f"{name}.post_attention_layernorm", hidden)
        x = self.filtered(f"{name}.mlp_conv", 0, normed, normed)
        inner = F.silu(self.linear(f"{name}.mlp.gate_proj", x)) * self.linear(f"{name}.mlp.up_proj", x)
        return hidden + self.filtered(f"{name}.mlp_conv", 1, self.linear(f"{name}.mlp.down_proj", inner), normed)

    def filtered(self, module, side, x, normed):
        if not self.has(f"{module}.kernel_projection"):
            return x
        base = self.tensors[f"{module}.base_kernel"][side]
        shifts = self.linear(f"{module}.kernel_projection", normed).unflatten(1, (2, len(base), -1))[:, side]
        taps = base + shifts.repeat_interleave(x.shape[1] // shifts.shape[2], 2)
        return torch.stack([sum(taps[t, j] * x[t - j] for j in range(len(base)) if j <= t) for t in range(len(x))])

    def by_target_id(self, logits):
        ids = torch.arange(len(logits)) + self.tensors.get("d2t", 0)
        return torch.full([target().config.vocab_size], -torch.inf).index_put([ids], logits.log_softmax(0))


@dataclass
class EagleFormulas(Formulas):
    window: int = 2048
    norm_before_residual: bool = False
    norm_output: bool = False

    def after(self, text, path):
        """Log-probabilities of the token that follows the text and then the drafts in `path`, and no confidence."""
        is_eagle3, states = self.has("norm"), self.norm("input_norm", features(tuple(text[:-1]), self.taps))
        states = [self.norm(f"fc_norm.{tap}", part) for tap, part in enumerate(states.chunk(len(self.taps), 1))]
        states = self.linear("fc", *states) if is_eagle3 and self.has("fc") else states[0]
        for depth in range(len(path) + 1):
            embedded = self.weight("embed_tokens")[text[1:] + path[:depth]]
            if is_eagle3:
                normed = self.norm("layers.0.hidden_norm", states)
                x = torch.cat([self.norm("layers.0.input_layernorm", embedded), normed], 1)
                residual = normed if self.norm_before_residual else states
            else:
                residual = x = self.linear("fc", embedded, states)
            output = self.layer(0, residual[-1:], x, torch.arange(len(x)) >= len(x) - self.window)
            states = torch.cat([states, self.norm("norm", output) if self.norm_output else output])
        return self.by_target_id(self.linear("lm_head", self.norm("norm", output[0]))), None


def everything(query, key, anchor):
    return key >= 0


@dataclass
class BlockFormulas(Formulas):
    size: int = 7
    anchor_first: bool = True
    sees: tuple = (everything, everything)  # for each layer, a function of positions
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None
    top_k: int | None = None  # of a selector

    def block(self, text):
        context = self.norm("hidden_norm", self.linear("fc", features(tuple(text[:-1]), self.taps)))
        hidden = self.weight("embed_tokens")[text[-1:] + [511] * (self.size - 1)] * self.embedding_scale
        anchor, keys = len(context), torch.arange(len(context) + self.size)
        for index, sees in enumerate(self.sees):
            x = torch.cat([context, self.norm(f"layers.{index}.input_layernorm", hidden)])
            hidden = self.layer(index, hidden, x, sees(keys[anchor:, None], keys, anchor))
        return self.norm("norm", hidden)

    def after(self, text, path):
        """Log-probabilities of the token that follows the text and then the drafts in `path`, and any confidence."""
        # Where row 0 predicts nothing, speculators still runs the Markov head over it, with the anchor as its token.
        previous = text[-1:] * (1 if self.anchor_first else 2) + path
        rows = self.block(text)[: len(previous)]
        logits, read = self.linear("lm_head", rows[-1]) * self.logit_scale, rows[-1]
        if self.logit_cap:
            logits = self.logit_cap * torch.tanh(logits / self.logit_cap)
        if self.top_k:
            logits = self.selected(logits, rows[-1], previous[-1])
        if self.has("markov_head.markov_w1"):
            embedded = self.weight("markov_head.markov_w1")[previous]
            logits = logits + self.linear("markov_head.markov_w2", self.markov(rows, embedded))
            read = torch.cat([read, embedded[-1]])
        if not self.has("confidence_head.proj"):
            return self.by_target_id(logits), None
        read = read[: self.weight("confidence_head.proj").shape[1]]
        return self.by_target_id(logits), float(self.linear("confidence_head.proj", read).sigmoid())

    def selected(self, logits, row, previous):
        before, after = (self.tensors[f"candidate_selector.{part}cessor_codebook"] for part in ("prede", "suc"))
        scores = after.float() @ (before[previous] * self.linear("candidate_selector.hidden_projection", row))
        scores = logits + scores[torch.arange(len(logits)) + self.tensors.get("d2t", 0)]
        return scores.where(logits >= logits.topk(self.top_k).values[-1], -torch.inf)

    def markov(self, rows, embedded):
        if self.has("markov_head.gate_proj"):
            return embedded[-1] * self.linear("markov_head.gate_proj", rows[-1], embedded[-1]).sigmoid()
        if not self.has("markov_head.joint_proj"):
            return embedded[-1]
        state = torch.zeros(embedded.shape[1])
        for row, token in zip(rows, embedded, strict=True):
            gate, update, output = self.linear("markov_head.joint_proj", state, token, row).chunk(3)
            state = gate.sigmoid() * state + (1 - gate.sigmoid()) * update.tanh()
        return output.tanh()
