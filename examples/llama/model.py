"""A Llama for one card. Nothing here knows of meshes; its parameters have the names that the hub gives them."""

import paddle
import paddle.nn.functional as F
from paddle import nn


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


class RMSNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.epsilon = config["rms_norm_eps"]
        self.weight = self.create_parameter(
            [config["hidden_size"]], default_initializer=nn.initializer.Constant(1)
        )

    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon) * self.weight


def rotated(x, cos, sin):
    first, second = paddle.chunk(x, 2, -1)
    return x * cos + paddle.concat([-second, first], -1) * sin


class Attention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, self.head_size = config["hidden_size"], head_size(config)
        self.heads, self.key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.q_proj = nn.Linear(width, self.heads * self.head_size, bias_attr=False)
        self.k_proj = nn.Linear(width, self.key_heads * self.head_size, bias_attr=False)
        self.v_proj = nn.Linear(width, self.key_heads * self.head_size, bias_attr=False)
        self.o_proj = nn.Linear(self.heads * self.head_size, width, bias_attr=False)
        self.dropout = nn.Dropout(config.get("attention_dropout", 0.0))

    def forward(self, x, cos, sin, mask):
        batch, length, _ = x.shape
        q, k, v = (
            project(x).reshape([batch, length, -1, self.head_size]).transpose([0, 2, 1, 3])
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        k, v = (paddle.repeat_interleave(each, self.heads // self.key_heads, 1) for each in (k, v))
        scores = paddle.matmul(q, k, transpose_y=True) * self.head_size**-0.5
        mixed = paddle.matmul(self.dropout(F.softmax(scores + mask)), v)
        return self.o_proj(mixed.transpose([0, 2, 1, 3]).reshape([batch, length, -1]))


class MLP(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.gate_proj = nn.Linear(width, inner, bias_attr=False)
        self.up_proj = nn.Linear(width, inner, bias_attr=False)
        self.down_proj = nn.Linear(inner, width, bias_attr=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), MLP(config)

    def forward(self, x, cos, sin, mask):
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.LayerList([Block(config) for _ in range(config["num_hidden_layers"])])
        self.norm = RMSNorm(config)
        is_tied = config.get("tie_word_embeddings")
        self.lm_head = (
            None if is_tied else nn.Linear(config["hidden_size"], config["vocab_size"], bias_attr=False)
        )

    def forward(self, ids):
        length, size = ids.shape[1], head_size(self.config)
        speeds = self.config["rope_theta"] ** (paddle.arange(0, size, 2, dtype="float32") / -size)
        angles = paddle.arange(length, dtype="float32").unsqueeze(1) * paddle.concat([speeds, speeds])
        mask = paddle.triu(paddle.full([length, length], -1e30), 1)
        x = self.embed_tokens(ids)
        for block in self.layers:
            x = block(x, angles.cos(), angles.sin(), mask)
        x = self.norm(x)
        return (
            self.lm_head(x) if self.lm_head else paddle.matmul(x, self.embed_tokens.weight, transpose_y=True)
        )


def loss_of(logits, labels):
    return F.cross_entropy(logits.reshape([-1, logits.shape[-1]]), labels.reshape([-1]))


@paddle.no_grad()
def generate(model, prompt, count, stop=None):
    """Greedy tokens, up to `stop`."""
    ids = list(prompt)
    while len(ids) < len(prompt) + count and (len(ids) == len(prompt) or ids[-1] != stop):
        ids.append(int(model(paddle.to_tensor([ids]))[0, -1].argmax(-1)))
    return ids[len(prompt) :]
