"""Ten models in the styles of public research code, warts included, written without sight of the rules.

Each entry of `STYLES` makes a float64 model without dropout, and a function that runs it on seeded data.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing, global_add_pool
from torch_geometric.utils import add_self_loops, degree, remove_self_loops, scatter, softmax

NODES, EDGES, WIDTH = 200, 1500, 16

Style = tuple[nn.Module, Callable[[nn.Module], Tensor]]


def seeded_graph(seed):
    torch.manual_seed(seed)
    return torch.randn(NODES, WIDTH, dtype=torch.float64), torch.randint(NODES, (2, EDGES))


class LightRecommender(nn.Module):
    """LightGCN: the graph is a plain attribute, and training calls `bpr_loss`, never `forward`."""

    def __init__(self, users, items, graph):
        super().__init__()
        self.num_users, self.num_items, self.Graph = users, items, graph
        self.embedding_user, self.embedding_item = nn.Embedding(users, WIDTH), nn.Embedding(items, WIDTH)

    def computer(self):
        all_emb = torch.cat([self.embedding_user.weight, self.embedding_item.weight])
        embs = [all_emb]
        for _ in range(3):
            all_emb = torch.sparse.mm(self.Graph, all_emb)
            embs.append(all_emb)
        return torch.split(torch.stack(embs, dim=1).mean(dim=1), [self.num_users, self.num_items])

    def bpr_loss(self, users, pos, neg):
        all_users, all_items = self.computer()
        users_emb, pos_emb, neg_emb = all_users[users.long()], all_items[pos.long()], all_items[neg.long()]
        pos_scores = torch.sum(torch.mul(users_emb, pos_emb), dim=1)
        neg_scores = torch.sum(torch.mul(users_emb, neg_emb), dim=1)
        return torch.mean(F.softplus(neg_scores - pos_scores))


def recommender() -> Style:
    torch.manual_seed(0)
    users, pos, neg = torch.randint(80, (EDGES,)), torch.randint(120, (EDGES,)), torch.randint(120, (EDGES,))
    pairs = torch.stack([torch.cat([users, pos + 80]), torch.cat([pos + 80, users])])
    scale = degree(pairs[0], NODES, torch.float64).clamp(min=1).rsqrt()
    values = scale[pairs[0]] * scale[pairs[1]]
    graph = torch.sparse_coo_tensor(pairs, values, (NODES, NODES), check_invariants=True).coalesce()
    return LightRecommender(80, 120, graph).double(), lambda model: model.bpr_loss(users, pos, neg)


class RelationalAutoencoder(nn.Module):
    """R-GCN with a mask for each relation, called through `encode` and `decode`."""

    def __init__(self, relations):
        super().__init__()
        self.entity = nn.Parameter(torch.randn(NODES, WIDTH))
        self.basis = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 4)
        self.comp = nn.Parameter(torch.randn(relations, 2))
        self.root = nn.Linear(WIDTH, WIDTH)

    def encode(self, edge_index, edge_type):
        weight = torch.einsum("rb,bio->rio", self.comp, self.basis)
        out = self.root(self.entity)
        for r in range(weight.size(0)):
            head, tail = edge_index[:, edge_type == r]
            mean = scatter(self.entity.index_select(0, head), tail, dim=0, dim_size=NODES, reduce="mean")
            out = out + mean @ weight[r]
        return torch.tanh(out)

    def decode(self, z, triples):
        return torch.einsum("ed,ed->e", z[triples[:, 0]], z[triples[:, 2]])


def knowledge_graph() -> Style:
    _, edge_index = seeded_graph(1)
    edge_type = torch.randint(2, (EDGES,))
    triples = torch.stack([edge_index[0], edge_type, edge_index[1]], dim=1)
    model = RelationalAutoencoder(2).double()
    return model, lambda model: model.decode(model.encode(edge_index, edge_type), triples)


class SignedCosineLayer(nn.Module):
    """A heterophily layer: neighbours count for or against by their cosine, with cached norms."""

    def __init__(self):
        super().__init__()
        self.fcn, self.coeff, self.norm = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.zeros(3)), None

    def forward(self, h, edge_index):
        row, col = edge_index[0], edge_index[1]
        if self.norm is None:
            deg = np.bincount(row.cpu().numpy(), minlength=h.shape[0]) + 1.0
            inverse = torch.from_numpy(np.power(deg, -0.5)).to(h.device)
            self.norm = inverse[row] * inverse[col]
        wh = self.fcn(h)
        sim = F.cosine_similarity(wh[row], wh[col], dim=-1) * self.norm
        pos = torch.zeros_like(wh).index_add(0, row, F.relu(sim).unsqueeze(-1) * wh[col])
        neg = torch.zeros_like(wh).index_add(0, row, -F.relu(-sim).unsqueeze(-1) * wh[col])
        coeff = F.softmax(self.coeff, dim=-1)
        return coeff[0] * pos + coeff[1] * neg + coeff[2] * wh


class SignedCosineNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([SignedCosineLayer(), SignedCosineLayer()])

    def forward(self, data):
        x, (edge_index, _) = data.x, remove_self_loops(data.edge_index)
        for i, conv in enumerate(self.convs):
            x = x + math.log(1 / (i + 2) + 1) * F.elu(conv(x, edge_index))
        return F.log_softmax(x, dim=1)


def heterophily() -> Style:
    x, edge_index = seeded_graph(2)
    data = Data(x=x, edge_index=edge_index)
    return SignedCosineNet().double(), lambda model: model(data)


class SparseTransformer(nn.Module):
    """A graph transformer that parks its heads on the batch, clamps its scores and divides at the end."""

    def __init__(self, heads=4):
        super().__init__()
        self.num_heads, self.out_dim = heads, WIDTH // heads
        self.Q, self.K, self.V = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)

    def propagate_attention(self, batch):
        src, dest = batch.K_h[batch.edge_index[0]], batch.Q_h[batch.edge_index[1]]
        score = torch.mul(src, dest) / np.sqrt(self.out_dim)
        score = torch.exp(score.sum(-1, keepdim=True).clamp(-5, 5))
        msg = batch.V_h[batch.edge_index[0]] * score
        batch.wV = torch.zeros_like(batch.V_h)
        batch.wV.index_add_(0, batch.edge_index[1], msg)
        batch.Z = score.new_zeros(batch.V_h.size(0), self.num_heads, 1)
        batch.Z.index_add_(0, batch.edge_index[1], score)

    def forward(self, batch):
        batch.Q_h = self.Q(batch.x).view(-1, self.num_heads, self.out_dim)
        batch.K_h = self.K(batch.x).view(-1, self.num_heads, self.out_dim)
        batch.V_h = self.V(batch.x).view(-1, self.num_heads, self.out_dim)
        self.propagate_attention(batch)
        return self.norm(batch.x + (batch.wV / (batch.Z + 1e-6)).flatten(1))


def graph_transformer() -> Style:
    x, edge_index = seeded_graph(3)
    return SparseTransformer().double(), lambda model: model(Data(x=x, edge_index=edge_index))


class RadialConv(MessagePassing):
    """Weighs each neighbour by a learned function of its distance, under a cosine cutoff."""

    def __init__(self, cutoff=5.0):
        super().__init__(aggr="mean", flow="target_to_source")
        self.cutoff = cutoff
        self.register_buffer("offset", torch.linspace(0, cutoff, 4))
        self.filter, self.lin = nn.Linear(4, 1), nn.Linear(WIDTH, WIDTH)

    def forward(self, h, edge_index, dist):
        rbf = torch.exp(-0.5 * (dist.view(-1, 1) - self.offset.view(1, -1)) ** 2)
        envelope = 0.5 * (torch.cos(dist * np.pi / self.cutoff) + 1.0)
        return self.propagate(edge_index, x=self.lin(h), W=self.filter(rbf), C=envelope)

    def message(self, x_j, W, C):
        return x_j * W * C.view(-1, 1)


class Potential(nn.Module):
    """Gives the energy of each molecule, and the forces as a gradient taken inside `forward`."""

    def __init__(self):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(10, WIDTH), nn.Linear(WIDTH, 1)
        self.interactions = nn.ModuleList([RadialConv(), RadialConv()])

    def forward(self, z, pos, edge_index, batch=None):
        assert z.dim() == 1 and z.dtype == torch.long
        batch = torch.zeros_like(z) if batch is None else batch
        pos = pos.clone().requires_grad_(True)
        row, col = edge_index
        dist = ((pos[row] - pos[col]).pow(2).sum(-1) + 1e-8).sqrt()
        h = self.embedding(z)
        for interaction in self.interactions:
            h = h + F.silu(interaction(h, edge_index, dist))
        energy = global_add_pool(self.readout(h), batch)
        (slope,) = torch.autograd.grad(energy.sum(), pos, create_graph=True)
        return energy, -slope


def molecules() -> Style:
    x, edge_index = seeded_graph(4)
    edge_index[1] = edge_index[0] // 20 * 20 + edge_index[1] % 20
    z, batch = torch.randint(10, (NODES,)), torch.arange(NODES) // 20

    def run(model):
        energy, forces = model(z, x[:, :3], edge_index, batch=batch)
        return torch.cat([energy.flatten(), forces.flatten()])

    return Potential().double(), run


class DiffusionForecaster(nn.Module):
    """A recurrent traffic model on [batch, nodes, width], which diffuses along and against the roads."""

    def __init__(self):
        super().__init__()
        self.mix, self.cell = nn.Linear(3 * WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)

    @staticmethod
    def walk(x, source, target, weight):
        total = weight.new_zeros(x.size(1)).scatter_add_(0, target, weight)
        out = x.new_zeros(x.shape)
        out.index_add_(1, target, x[:, source, :] * (weight / total[target]).view(1, -1, 1))
        return out

    def forward(self, history, edge_index, edge_weight, H=None):
        b, steps, n, _ = history.shape
        if H is None:
            H = torch.zeros(b, n, WIDTH, dtype=history.dtype).to(history.device)
        for t in range(steps):
            x = history[:, t] + H
            along = self.walk(x, edge_index[0], edge_index[1], edge_weight)
            against = self.walk(x, edge_index[1], edge_index[0], edge_weight)
            mixed = self.mix(torch.cat([x, along, against], dim=-1))
            H = self.cell(mixed.reshape(b * n, -1), H.reshape(b * n, -1)).view(b, n, -1)
        return H


def temporal() -> Style:
    _, edge_index = seeded_graph(5)
    history, weight = torch.randn(2, 3, NODES, WIDTH).double(), torch.rand(EDGES).double() + 0.1
    return DiffusionForecaster().double(), lambda model: model(history, edge_index, weight)


class Frame:
    """What is left of a DGL graph after a port: two index lists, and dictionaries of features."""

    def __init__(self, src, dst, n):
        self.src, self.dst, self.n, self.ndata, self.edata = src, dst, n, {}, {}

    def u_add_v(self, u, v, out):
        self.edata[out] = self.ndata[u][self.src] + self.ndata[v][self.dst]

    def u_mul_e_sum(self, u, e, out):
        m = self.ndata[u][self.src] * self.edata[e]
        self.ndata[out] = m.new_zeros((self.n, *m.shape[1:])).index_add_(0, self.dst, m)


class PortedAttention(nn.Module):
    def __init__(self, heads=2):
        super().__init__()
        self._heads, self.fc = heads, nn.Linear(WIDTH, heads * WIDTH, bias=False)
        self.attn_l = nn.Parameter(torch.randn(1, heads, WIDTH))
        self.attn_r = nn.Parameter(torch.randn(1, heads, WIDTH))

    def forward(self, g, feat):
        if (torch.bincount(g.dst, minlength=g.n) == 0).any():
            raise ValueError("Some nodes have no edge into them.")
        ft = self.fc(feat).view(-1, self._heads, WIDTH)
        el, er = (ft * self.attn_l).sum(dim=-1).unsqueeze(-1), (ft * self.attn_r).sum(dim=-1).unsqueeze(-1)
        g.ndata.update({"ft": ft, "el": el, "er": er})
        g.u_add_v("el", "er", "e")
        g.edata["a"] = softmax(F.leaky_relu(g.edata.pop("e"), 0.2), g.dst, num_nodes=g.n)
        g.u_mul_e_sum("ft", "a", "ft")
        return g.ndata["ft"].mean(1)


def dgl_port() -> Style:
    x, edge_index = seeded_graph(6)
    src, dst = add_self_loops(edge_index, num_nodes=NODES)[0]
    return PortedAttention().double(), lambda model: model(Frame(src, dst, NODES), x)


def tf_gather(params, indices):
    return torch.gather(params, 0, indices.unsqueeze(-1).expand(-1, params.size(-1)))


def unsorted_segment_sum(data, segment_ids, num_segments):
    result = data.new_full((num_segments, data.size(1)), 0)
    result.scatter_add_(0, segment_ids.unsqueeze(-1).expand(-1, data.size(1)), data)
    return result


class PortedGatedNet(nn.Module):
    """A gated graph network from TensorFlow: a feed dictionary, [edges, 2] lists and segment sums."""

    def __init__(self):
        super().__init__()
        self.params = {"num_timesteps": 2, "use_edge_msg_avg_aggregation": True}
        self.edge_weights = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.gru = nn.GRUCell(WIDTH, WIDTH)

    def forward(self, feed):
        states, pairs = feed["initial_node_representation"], feed["adjacency_list"]
        for _ in range(self.params["num_timesteps"]):
            messages = torch.matmul(tf_gather(states, pairs[:, 0]), self.edge_weights)
            incoming = unsorted_segment_sum(messages, pairs[:, 1], states.shape[0])
            if self.params["use_edge_msg_avg_aggregation"]:
                incoming /= unsorted_segment_sum(torch.ones_like(messages), pairs[:, 1], len(states)) + 1e-7
            states = self.gru(incoming, states)
        return states


def tensorflow_port() -> Style:
    x, edge_index = seeded_graph(7)
    feed = {"initial_node_representation": x, "adjacency_list": edge_index.t().contiguous()}
    return PortedGatedNet().double(), lambda model: model(feed)


class EarlySparseAttention(nn.Module):
    """Attention from before PyG: features are columns, and the weights go into a new sparse matrix."""

    def __init__(self):
        super().__init__()
        self.W = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.a = nn.Parameter(torch.randn(1, 2 * WIDTH) / 4)
        self.leakyrelu = nn.LeakyReLU(0.2)

    def forward(self, input, adj):
        N, edge = input.size()[0], adj.nonzero().t()
        h = torch.mm(input, self.W)
        assert not torch.isnan(h).any()
        edge_h = torch.cat((h[edge[0, :], :], h[edge[1, :], :]), dim=1).t()
        edge_e = torch.exp(-self.leakyrelu(self.a.mm(edge_h).squeeze()))
        matrix = torch.sparse_coo_tensor(edge, edge_e, torch.Size([N, N]), check_invariants=False)
        rowsum = torch.sparse.mm(matrix, torch.ones(N, 1, dtype=h.dtype))
        return F.elu(torch.sparse.mm(matrix, h).div(rowsum))


def early_attention() -> Style:
    x, edge_index = seeded_graph(8)
    adj = torch.eye(NODES)
    adj[edge_index[0], edge_index[1]] = 1
    return EarlySparseAttention().double(), lambda model: model(x, adj)


class HypergraphNet(nn.Module):
    """Averages nodes into hyperedges and back, with the incidence lists and degrees kept as buffers."""

    def __init__(self, vertex, edges):
        super().__init__()
        self.register_buffer("vertex", vertex)
        self.register_buffer("edges", edges)
        self.register_buffer("degV", torch.bincount(vertex, minlength=NODES).clamp(min=1).pow(-0.5)[:, None])
        self.Ws = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, X):
        X0, count = X, int(self.edges.max()) + 1
        for i, W in enumerate(self.Ws):
            Xve = X[self.vertex]
            index = self.edges.view(-1, 1).expand_as(Xve)
            Xe = X.new_zeros(count, WIDTH).scatter_reduce(0, index, Xve, "mean", include_self=False)
            Xv = torch.zeros_like(X)
            Xv.index_put_((self.vertex,), Xe[self.edges], accumulate=True)
            Xi = 0.9 * Xv * self.degV + 0.1 * X0
            beta = np.log(0.5 / (i + 1) + 1)
            X = F.relu((1 - beta) * Xi + beta * W(Xi))
        return X


def hypergraph() -> Style:
    x, incidence = seeded_graph(9)
    return HypergraphNet(incidence[0], incidence[1] % 90).double(), lambda model: model(x)


STYLES: dict[str, Callable[[], Style]] = {
    "recommender": recommender,
    "knowledge graph": knowledge_graph,
    "heterophily": heterophily,
    "graph transformer": graph_transformer,
    "molecules": molecules,
    "temporal": temporal,
    "DGL port": dgl_port,
    "TensorFlow port": tensorflow_port,
    "early attention": early_attention,
    "hypergraph": hypergraph,
}
