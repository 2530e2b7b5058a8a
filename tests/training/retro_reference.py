"""RETRO in plain torch, one sequence and one neighbor at a time. Padding is cut out, where ours is masked."""

import torch
import torch.nn.functional as F


class PlainRetro:
    def __init__(self, model, weights):
        self.model, self.retro = model, model.retro
        self.weights = {
            name: value.detach().clone().requires_grad_()
            for name, value in weights.items()
            if value is not None
        }

    def logits(self, tokens, neighbors, is_text):
        table = self.weights["embedding.word_embeddings.weight"]
        states, places, encoded = table[tokens], torch.arange(len(tokens)), None
        for layer in range(self.model.layers):
            is_reader = layer in self.retro.decoder_cross_attention
            if is_reader and encoded is None:
                chunks = states.split(self.retro.chunk_size)
                encoded = [self._encode_all(*each) for each in zip(chunks, neighbors, is_text, strict=True)]
            states = states + self._self_attention(f"decoder.layers.{layer}", states, places, causal=True)
            if is_reader:
                states = states + torch.cat(
                    [self._read(layer, states, at, encoded) for at in places.tolist()]
                )
            states = states + self._feed_forward(f"decoder.layers.{layer}", states)
        output = table if self.model.tied_embeddings else self.weights["output_layer.weight"]
        return self._norm("decoder.final_layernorm", states) @ output[: self.model.vocab_size].T

    def _read(self, layer, states, at, encoded):
        """A token reads the neighbors of the last whole chunk, and counts its place from that chunk."""
        size, token = self.retro.chunk_size, states[at : at + 1]
        chunk = (at + 1) // size - 1
        if chunk < 0 or not encoded[chunk]:
            return torch.zeros_like(token)
        context, places = (torch.cat(parts) for parts in zip(*encoded[chunk], strict=True))
        name = f"decoder_cross_attention.{layer}"
        return self._cross_attention(name, token, torch.tensor([at - chunk * size]), context, places)

    def _encode_all(self, chunk, neighbors, is_text):
        found = [(ids, real.nonzero()[:, 0]) for ids, real in zip(neighbors, is_text, strict=True)]
        return [(self._encode(chunk, ids[places], places), places) for ids, places in found if len(places)]

    def _encode(self, chunk, tokens, places):
        states = self.weights["embedding.word_embeddings.weight"][tokens]
        for layer in range(self.retro.encoder_layers):
            states = states + self._self_attention(f"encoder.layers.{layer}", states, places, causal=False)
            if layer in self.retro.encoder_cross_attention:
                name, context = f"encoder_cross_attention.{layer}", self._norm("chunk_norm", chunk)
                states = states + self._cross_attention(
                    name, states, places, context, torch.arange(len(chunk))
                )
            states = states + self._feed_forward(f"encoder.layers.{layer}", states)
        return self._norm("encoder.final_layernorm", states)

    def _self_attention(self, layer, states, places, causal):
        width, groups = self.model.head_dim, self.model.kv_heads
        sharing = self.model.attention_heads // groups
        fused = self._linear(
            f"{layer}.self_attention.linear_qkv", self._norm(f"{layer}.input_layernorm", states)
        )
        query, *shared = fused.view(len(states), groups, sharing + 2, width).split([sharing, 1, 1], dim=2)
        key, value = (heads.expand_as(query).flatten(1, 2) for heads in shared)
        read = self._attend(query.flatten(1, 2), places, key, value, places, causal)
        return self._linear(f"{layer}.self_attention.linear_proj", read)

    def _cross_attention(self, name, states, places, context, context_places):
        heads = self.model.attention_heads
        query = self._linear(f"{name}.linear_q", self._norm(f"{name}.norm", states)).view(
            len(states), heads, -1
        )
        key, value = self._linear(f"{name}.linear_kv", context).view(len(context), heads, 2, -1).unbind(2)
        read = self._attend(query, places, key, value, context_places, causal=False)
        return self._linear(f"{name}.linear_proj", read)

    def _attend(self, query, places, key, value, key_places, causal):
        scores = torch.einsum("qhd,khd->hqk", self._turn(query, places), self._turn(key, key_places))
        if causal:
            scores = scores.masked_fill(key_places > places[:, None], -torch.inf)
        return torch.einsum("hqk,khd->qhd", (scores / self.model.head_dim**0.5).softmax(-1), value).flatten(1)

    def _turn(self, heads, places):
        pairs = min(self.retro.rotary_dim, self.model.head_dim) // 2
        angles = places[:, None, None] * self.model.rope.base ** -(torch.arange(pairs) / pairs)
        turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], dim=-1)

    def _feed_forward(self, layer, states):
        inner = self._linear(f"{layer}.mlp.linear_fc1", self._norm(f"{layer}.pre_mlp_layernorm", states))
        gate, rest = inner.chunk(2, dim=-1)
        active = F.gelu(inner) if self.model.activation == "gelu" else F.silu(gate) * rest
        return self._linear(f"{layer}.mlp.linear_fc2", active)

    def _linear(self, name, states):
        return F.linear(states, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, states):
        weight, epsilon = self.weights[f"{name}.weight"], self.model.norm_epsilon
        if self.model.norm == "rmsnorm":
            return F.rms_norm(states, weight.shape, weight, epsilon)
        return F.layer_norm(states, weight.shape, weight, self.weights[f"{name}.bias"], epsilon)
