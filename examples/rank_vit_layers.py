"""Ranks the kinds of layer in a vision transformer from timm by the harm that a bit flip does.

The inputs are crops of scikit-image's photographs. A trial is harmful if its output is not finite
or its top class is not the clean model's. Every kind gets the same number of trials, so a rate is
the harm of one fault in that kind, whatever its share of the model.
"""

import sys

import torch
from classifiers import crops, model_for, parser_for, positive
from torch import nn

from highway_ext.faults import Campaign, Rate

PHOTOGRAPHS = ["chelsea", "astronaut", "coffee", "rocket", "stereo_motorcycle", "camera"]
NORMALISATION = "normalisation"
ENDINGS = {  # of the layers' names in timm
    "patch embedding": "patch_embed.proj",
    "attention, qkv": "attn.qkv",
    "attention, output": "attn.proj",
    "MLP, first": "mlp.fc1",
    "MLP, second": "mlp.fc2",
    "head": "head",
}
SIGN_AND_EXPONENT = range(23, 32)  # The mantissa does almost no harm, and would dilute the rest.


def kinds_in(model: nn.Module) -> dict[str, list[str | type]]:
    names = [name for name, _ in model.named_modules()]
    kinds: dict[str, list[str | type]] = {NORMALISATION: [nn.LayerNorm]}
    for kind, ending in ENDINGS.items():
        kinds[kind] = [name for name in names if name.endswith(ending)]
        if not kinds[kind]:
            sys.exit(f"The model has no layer named {ending}, but one of timm's ViTs is expected.")
    return kinds


def verdict(harm: dict[str, Rate]) -> str:
    """Compares normalisation with the most harmful of the other kinds, by their intervals."""
    rival = max(harm.keys() - {NORMALISATION}, key=lambda kind: (harm[kind].value, kind))
    own, other = harm[NORMALISATION], harm[rival]
    assert not (own.low is None or own.high is None or other.low is None or other.high is None)
    if own.low > other.high:
        return f"agrees: normalisation is above the next kind, {rival}"
    if own.high < other.low:
        return f"disagrees: normalisation is below {rival}"
    return f"undecided: the intervals of normalisation and of {rival} overlap"


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(model="vit_small_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--samples", type=positive, help="a kind and site: 300, or 10,000 on a GPU")
    parser.add_argument("--crops", type=positive, default=12, help="crops to run on")
    args = parser.parse_args()
    samples = args.samples or (10_000 if args.device == "cuda" else 300)
    torch.manual_seed(0)
    model = model_for(args).to(args.device)
    kinds, images = kinds_in(model), torch.cat(list(crops(PHOTOGRAPHS, args.crops, args.size)))

    harm: dict[str, dict[str, Rate]] = {"weight": {}, "output": {}}
    for kind, layers in kinds.items():
        campaign = Campaign(
            model, images, sites=list(harm), layers=layers, samples=samples, bits=SIGN_AND_EXPONENT
        )
        for site, rates in campaign.run(shard=(0, 1)).rates().items():
            harm[site][kind] = rates.harmful

    print("published: the normalisation layers are the critical ones (arXiv 2606.07620)")
    for site, own in harm.items():
        print(f"\nharmful flips of a sign or exponent bit, in the {site}s")
        for kind in sorted(own, key=lambda kind: -own[kind].value):
            print(f"  {kind:20}{own[kind]}")
        print(verdict(own))


if __name__ == "__main__":
    main()
