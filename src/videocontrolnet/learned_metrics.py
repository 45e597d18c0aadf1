"""The paper's metrics that need a neural network. Imports are lazy, because torchmetrics is an optional dependency."""

import warnings
from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from .components.compat import allow_torchmetrics_pickle
from .components.ops.images import to_image

Device = torch.device | str

CLIP_MODEL = "openai/clip-vit-base-patch32"
INCEPTION_FEATURES = 2048
FVD_LENGTH, FVD_STRIDE = 16, 4  # the length and the spacing of the clips that FVD compares, in frames


class LearnedMetric(Protocol):
    def update(self, source: Tensor, output: Tensor) -> None:
        """Accumulate the next frame of the two videos, both [1,3,H,W] in [0, 1]."""

    def compute(self) -> float: ...


class ClipSimilarity:
    """The mean cosine similarity between the CLIP embeddings of the prompt and the output frames."""

    def __init__(self, prompt: str, device: Device) -> None:
        from transformers import CLIPModel, CLIPProcessor

        self.processor = CLIPProcessor.from_pretrained(CLIP_MODEL)
        self.model = CLIPModel.from_pretrained(CLIP_MODEL).to(device)
        tokens = self.processor(text=prompt, return_tensors="pt").to(device)
        length, limit = tokens.input_ids.shape[1], self.model.config.text_config.max_position_embeddings
        if length > limit:
            raise ValueError(f"The metric clipsim requires a `prompt` of at most {limit} tokens, got {length}.")
        self.text_embedding = self.model.get_text_features(**tokens).pooler_output.detach()
        self.similarity_sum, self.frame_count = 0.0, 0

    def update(self, source: Tensor, output: Tensor) -> None:
        inputs = self.processor(images=to_image(output), input_data_format="channels_last", return_tensors="pt")
        image_embedding = self.model.get_image_features(**inputs.to(output.device)).pooler_output
        self.similarity_sum += float(torch.cosine_similarity(image_embedding, self.text_embedding))
        self.frame_count += 1

    def compute(self) -> float:
        return self.similarity_sum / self.frame_count


class Lpips:
    """The mean perceptual distance between corresponding output and source frames."""

    MIN_SIDE = 32

    def __init__(self, prompt: str, device: Device) -> None:
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        with allow_torchmetrics_pickle():
            self.metric = LearnedPerceptualImagePatchSimilarity("alex", normalize=True).to(device)

    def update(self, source: Tensor, output: Tensor) -> None:
        if (side := min(source.shape[-2:])) < self.MIN_SIDE:
            raise ValueError(f"The metric lpips requires frame sides of at least {self.MIN_SIDE} pixels, got {side}.")
        self.metric.update(output, source)

    def compute(self) -> float:
        return float(self.metric.compute())


class Fid:
    """The Fréchet distance between the Inception features of the source and output frames."""

    def __init__(self, prompt: str, device: Device) -> None:
        from torchmetrics.image.fid import FrechetInceptionDistance

        self.metric = FrechetInceptionDistance(INCEPTION_FEATURES, normalize=True).to(device)

    def update(self, source: Tensor, output: Tensor) -> None:
        self.metric.update(source, real=True)
        self.metric.update(output, real=False)

    def compute(self) -> float:
        if (frame_count := int(self.metric.real_features_num_samples)) < 2:
            raise ValueError(f"The metric fid requires at least 2 frames, got {frame_count}.")
        return float(self.metric.compute())


class InceptionScore:
    """The Inception Score of the output with a single split, because a clip has too few frames for random splits."""

    def __init__(self, prompt: str, device: Device) -> None:
        from torchmetrics.image import inception

        with warnings.catch_warnings(action="ignore", category=UserWarning):  # a memory warning about 4 kB per frame
            self.metric = inception.InceptionScore(splits=1, normalize=True).to(device)

    def update(self, source: Tensor, output: Tensor) -> None:
        self.metric.update(output)

    def compute(self) -> float:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the std of a single split is undefined
            return float(self.metric.compute()[0])


class Fvd:
    """The Fréchet distance between overlapping clips of the source and of the output.

    The original FVD uses Kinetics-400 logits from I3D, which no maintained library provides. S3D is its successor.
    """

    def __init__(self, prompt: str, device: Device) -> None:
        from torchmetrics.image.fid import FrechetInceptionDistance
        from torchvision.models.video import S3D_Weights, s3d

        weights = S3D_Weights.KINETICS400_V1
        network: nn.Module = s3d(weights=weights, progress=False).eval()
        network.num_features = torch.tensor(len(weights.meta["categories"]))
        self.metric = FrechetInceptionDistance(network).to(device)
        self.preprocess = weights.transforms()
        self.window: deque[Tensor] = deque(maxlen=FVD_LENGTH)
        self.frame_count = 0

    def update(self, source: Tensor, output: Tensor) -> None:
        self.window.append(self.preprocess(torch.stack([source, output])))  # [2,3,1,224,224], standardized
        self.frame_count += 1
        if self.frame_count >= FVD_LENGTH and (self.frame_count - FVD_LENGTH) % FVD_STRIDE == 0:
            source_clip, output_clip = torch.cat(list(self.window), dim=2).split(1)
            self.metric.update(source_clip, real=True)
            self.metric.update(output_clip, real=False)

    def compute(self) -> float:
        if self.frame_count < (min_frames := FVD_LENGTH + FVD_STRIDE):
            raise ValueError(f"The metric fvd requires at least {min_frames} frames, got {self.frame_count}.")
        return float(self.metric.compute())


_INCEPTION_WEIGHTS = "torch-fidelity's Inception v3 (weights-inception-2015-12-05-6726825d.pth)"
LEARNED_METRICS: dict[str, tuple[Callable[[str, Device], LearnedMetric], str]] = {  # (class, description of weights)
    "clipsim": (ClipSimilarity, f"{CLIP_MODEL} from the Hugging Face Hub"),
    "lpips": (Lpips, "torchvision's AlexNet (alexnet-owt-7be5be79.pth)"),
    "fid": (Fid, _INCEPTION_WEIGHTS),
    "is": (InceptionScore, _INCEPTION_WEIGHTS),
    "fvd": (Fvd, "torchvision's S3D for Kinetics-400 (s3d-d76dad2f.pth)"),
}


def load_metric(name: str, prompt: str, device: Device) -> LearnedMetric:
    load, weights = LEARNED_METRICS[name]
    try:
        return load(prompt, device)
    except ImportError as error:
        raise ImportError(
            f"The metric {name} requires an extra. In the checkout, run: pip install -e '.[metrics]'"
        ) from error
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise OSError(f"Could not load the weights of {weights} for the metric {name}: {reason}") from error
