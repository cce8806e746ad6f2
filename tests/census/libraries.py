"""Stock models of other people's libraries, at their smallest and without dropout."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from census import CASES, SAMPLES, Case, case, classify, loss_by_name, pictures

IN_FLOAT32 = 1e-6  # Such a model computes a loss, a norm or a softmax in float32.
TEXT = dict(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)


def without_dropout(model):
    for part in model.modules():
        if isinstance(part, nn.modules.dropout._DropoutNd):
            part.p = 0.0
        for name, value in vars(part).items():
            if "drop" in name and isinstance(value, float):
                setattr(part, name, 0.0)
    return model.train()


# torchvision and timm


@case
def torchvision_resnet():
    from torchvision.models import ResNet, resnet

    return Case(ResNet(resnet.BasicBlock, [1, 1, 1, 1], 3), pictures(64), tolerance=1e-7)


@case
def torchvision_vit():
    from torchvision.models import VisionTransformer

    return Case(VisionTransformer(16, 8, 1, 2, 8, 8, num_classes=3), pictures(16))


@case
def torchvision_segmentation():
    from torchvision.models.segmentation import FCN

    model = FCN(Features("out"), nn.Conv2d(8, 3, 1))
    data = [(picture, torch.randint(3, (16, 16))) for picture, _ in pictures(16)]
    return Case(model, data, lambda model, batch: F.cross_entropy(model(batch[0])["out"], batch[1]))


class Features(nn.Conv2d):
    def __init__(self, key):
        super().__init__(3, 8, 8, 8)
        self.key = key

    def forward(self, x):
        return {self.key: super().forward(x).tanh()}


def detection(make, **options):
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    data = []
    for index in range(SAMPLES):
        corners = 8 * torch.rand(1 + index % 2, 2)
        target = dict(
            boxes=torch.cat([corners, corners + 16], 1), labels=torch.ones(len(corners), dtype=torch.long)
        )
        data.append((torch.rand(3, 32, 28 + index % 3), target))
    anchors = {options.pop("anchors", "anchor_generator"): AnchorGenerator(((16,),), ((1.0,),))}
    model = make(Features("0"), **{"num_classes": 2, "min_size": 32, "max_size": 40} | anchors | options)
    arguments = dict(collate_fn=lambda items: tuple(zip(*items, strict=True)))
    return Case(
        model, data, lambda model, batch: sum(model(*batch).values()), arguments, tolerance=IN_FLOAT32
    )


@case
def torchvision_retinanet():
    from torchvision.models.detection import RetinaNet

    return detection(RetinaNet)


@case
def torchvision_faster_rcnn():
    from torchvision.models.detection import FasterRCNN, faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    # The samplers take every candidate here, so that their random order does not matter.
    heads = dict(box_head=faster_rcnn.TwoMLPHead(32, 8), box_predictor=faster_rcnn.FastRCNNPredictor(8, 2))
    pool = MultiScaleRoIAlign(["0"], 2, 2)
    return detection(FasterRCNN, anchors="rpn_anchor_generator", num_classes=None, box_roi_pool=pool, **heads)


def add_timm(name, side, **options):
    def build():
        import timm

        return Case(timm.create_model(name, num_classes=3, **options), pictures(side), tolerance=1e-7)

    CASES[f"timm_{name}"] = build


add_timm("test_convnext", 32)
add_timm("test_efficientnet", 64)
add_timm("test_nfnet", 32)
add_timm(
    "swin_tiny_patch4_window7_224",
    16,
    img_size=16,
    embed_dim=8,
    depths=(2,),
    num_heads=(2,),
    window_size=2,
    drop_path_rate=0.0,
)


# Transformers and peft


def token_rows():
    return [torch.randint(4, 19, (4 + 3 * index % 5,)) for index in range(SAMPLES)]


def pad(items):
    columns = {key: [item[key] for item in items] for key in items[0]}
    batch = {
        key: pad_sequence(rows, batch_first=True, padding_value=-100 * (key == "labels"))
        if rows[0].dim()
        else torch.stack(rows)
        for key, rows in columns.items()
    }
    return batch | {"attention_mask": (batch["input_ids"] > 0).long()}


def transformers_model(name, **config):
    import transformers

    kind = getattr(transformers, name)
    return without_dropout(kind(kind.config_class(**config)))


def language_model(model):
    data = [dict(input_ids=ids, labels=ids) for ids in token_rows()]
    return Case(model, data, loss_by_name, dict(collate_fn=pad), sees_whole_batch=True, tolerance=IN_FLOAT32)


def text_classifier(model):
    data = [dict(input_ids=ids, labels=ids[0] % 2) for ids in token_rows()]
    return Case(model, data, loss_by_name, dict(collate_fn=pad), tolerance=IN_FLOAT32)


def llama(**config):
    return transformers_model("LlamaForCausalLM", **TEXT | config)


@case
def transformers_llama():
    return language_model(llama())


@case
def transformers_llama_with_checkpointing():
    (model := llama()).gradient_checkpointing_enable()
    return language_model(model)


@case
def transformers_dynamic_rotary_scaling():
    rotary = dict(rope_type="dynamic", factor=2.0, rope_theta=100.0)
    job = language_model(llama(max_position_embeddings=4, rope_parameters=rotary))
    job.data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(4, 19, (SAMPLES, 8))]
    return job


@case
def transformers_gpt2():
    return language_model(transformers_model("GPT2LMHeadModel", vocab_size=20, n_embd=8, n_layer=1, n_head=2))


@case
def transformers_mamba():
    return language_model(
        transformers_model(
            "MambaForCausalLM", vocab_size=20, hidden_size=8, num_hidden_layers=1, state_size=2
        )
    )


@case
def transformers_t5():
    sizes = dict(
        vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return language_model(transformers_model("T5ForConditionalGeneration", **sizes))


@case
def transformers_bert():
    return text_classifier(transformers_model("BertForSequenceClassification", **TEXT))


@case
def transformers_longformer():
    return text_classifier(
        transformers_model("LongformerForSequenceClassification", **TEXT, attention_window=4)
    )


@case
def transformers_question_answering():
    rows = torch.randint(4, 19, (SAMPLES, 6))
    data = [dict(input_ids=ids, start_positions=ids[0] % 3, end_positions=3 + ids[1] % 3) for ids in rows]
    return Case(transformers_model("BertForQuestionAnswering", **TEXT), data, loss_by_name)


@case
def transformers_hubert():
    sounds = dict(
        conv_dim=(4,),
        conv_stride=(4,),
        conv_kernel=(4,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    model = transformers_model(
        "HubertForSequenceClassification", **TEXT, **sounds, layerdrop=0.0, mask_time_prob=0.0
    )
    data = [dict(input_values=torch.randn(32), labels=index % 2) for index in range(SAMPLES)]
    return Case(model, data, loss_by_name)


@case
def transformers_clip():
    model = transformers_model(
        "CLIPModel", text_config=TEXT, vision_config=TEXT | dict(image_size=8, patch_size=4), projection_dim=4
    )
    data = [dict(input_ids=torch.randint(4, 19, (5,)), pixel_values=picture) for picture, _ in pictures(8)]
    return Case(model, data, lambda model, batch: model(**batch, return_loss=True).loss, tolerance=IN_FLOAT32)


@case
def transformers_llava():
    vision = TEXT | dict(model_type="clip_vision_model", image_size=8, patch_size=4)
    configs = dict(text_config=TEXT | dict(model_type="llama"), vision_config=vision, vision_feature_layer=-1)
    model = transformers_model(
        "LlavaForConditionalGeneration", **configs, image_token_index=19, image_seq_length=4
    )
    rows = torch.cat([torch.full((SAMPLES, 4), 19), torch.randint(4, 19, (SAMPLES, 4))], 1)
    data = [dict(input_ids=ids, labels=ids, pixel_values=torch.randn(3, 8, 8)) for ids in rows]
    return Case(model, data, loss_by_name, tolerance=IN_FLOAT32)


@case
def transformers_detr():
    backbone = dict(
        model_type="resnet", embedding_size=4, hidden_sizes=[4], depths=[1], out_features=["stage1"]
    )
    sizes = dict(
        d_model=8, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8, num_queries=3
    )
    heads = dict(encoder_attention_heads=2, decoder_attention_heads=2)
    model = transformers_model("DetrForObjectDetection", backbone_config=backbone, **sizes, **heads)
    boxes = [
        dict(class_labels=torch.zeros(1 + index % 2).long(), boxes=0.3 + 0.3 * torch.rand(1 + index % 2, 4))
        for index in range(SAMPLES)
    ]

    def collate(items):
        return dict(
            pixel_values=torch.stack([picture for picture, _ in items]),
            labels=[labels for _, labels in items],
        )

    job = Case(
        model,
        list(zip(torch.rand(SAMPLES, 3, 16, 16), boxes, strict=True)),
        loss_by_name,
        dict(collate_fn=collate),
    )
    job.tolerance = IN_FLOAT32
    return job


def add_peft(name, config, **options):
    def build():
        import peft

        model = peft.get_peft_model(
            llama(initializer_range=0.3), getattr(peft, config)(task_type="CAUSAL_LM", **options)
        )
        return language_model(model.double().train())

    CASES[f"peft_{name}"] = build


add_peft("lora", "LoraConfig", r=2)
add_peft("dora", "LoraConfig", r=2, use_dora=True)
add_peft("ia3", "IA3Config")
add_peft("prompt_tuning", "PromptTuningConfig", num_virtual_tokens=2)


# diffusers and PyTorch Geometric


@case
def diffusers_unet():
    from diffusers import UNet2DModel

    blocks = dict(down_block_types=["AttnDownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[8])
    model = UNet2DModel(8, **blocks, layers_per_block=1, norm_num_groups=2, attention_head_dim=4)
    data = [(picture, 40 * index, torch.randn(3, 8, 8)) for index, (picture, _) in enumerate(pictures(8))]

    def loss(output, noise):
        return F.mse_loss(output.sample, noise)

    return Case(
        model,
        data,
        lambda model, batch: loss(model(*batch[:2]), batch[2]),
        dict(loss=loss),
        tolerance=IN_FLOAT32,
    )


@case
def diffusers_autoencoder():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=[4], norm_num_groups=2, latent_channels=2)

    def loss(output, picture):
        return F.l1_loss(output.sample, picture)

    data = [(picture, picture) for picture, _ in pictures(4)]
    return Case(model, data, lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss))


def graphs(labels_per_node):
    from torch_geometric.data import Data

    sizes = [3 + index % 4 for index in range(SAMPLES)]
    return [
        Data(
            torch.randn(size, 4),
            torch.randint(size, (2, 6)),
            y=torch.randint(3, (size if labels_per_node else 1,)),
        )
        for size in sizes
    ]


class GraphClassifier(nn.Module):
    def __init__(self):
        from torch_geometric.nn import MLP, GINConv

        super().__init__()
        self.convolution, self.head = GINConv(MLP([4, 8, 8]), train_eps=True), nn.Linear(8, 3)

    def forward(self, graph):
        from torch_geometric.nn import global_mean_pool

        return self.head(global_mean_pool(self.convolution(graph.x, graph.edge_index), graph.batch))


@case
def geometric_graph_classifier():
    from torch_geometric.data import Batch

    arguments = dict(collate_fn=Batch.from_data_list)
    return Case(
        GraphClassifier(), graphs(False), lambda model, batch: classify(model, (batch, batch.y)), arguments
    )


def add_geometric(name):
    def build():
        import torch_geometric

        def plain_loss(model, batch):
            return F.cross_entropy(model(batch.x, batch.edge_index), batch.y)

        arguments = dict(collate_fn=torch_geometric.data.Batch.from_data_list)
        model = getattr(torch_geometric.nn, name)(4, 8, 2, 3)
        return Case(model, graphs(True), plain_loss, arguments, sees_whole_batch=True)

    CASES[f"geometric_{name.lower()}"] = build


add_geometric("GCN")
add_geometric("GAT")
