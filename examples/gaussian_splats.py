"""Gaussian splats: fit an image with translucent ellipses. A kernel renders them, and PyTorch does the rest.

The kernel blends front to back, in a loop whose length differs between tiles. It needs the `torch` extra.
"""

import argparse

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image
from tqdm import trange

import treadle as wp

TILE, LONGEST_SIDE = 16, 256
REACH = 3.0
"""The number of standard deviations beyond which a splat is not drawn."""


@wp.kernel
def blend(
    centres: wp.array[wp.vec2],
    shapes: wp.array[wp.mat22],
    colours: wp.array[wp.vec3],
    opacities: wp.array[float],
    starts: wp.array[int],
    members: wp.array[int],
    pixels: wp.array3d[wp.vec3],
):
    """A shape takes an offset in pixels to one in standard deviations. A tile's splats are a run of `members`."""
    row, column, k = wp.tid()
    tile = row * pixels.shape[1] + column
    position = wp.vec2(float(row * TILE + k // TILE), float(column * TILE + k % TILE))
    colour, light = wp.vec3(), 1.0
    for member in range(starts[tile], starts[tile + 1]):
        splat = members[member]
        distance = wp.length_sq(shapes[splat] @ (position - centres[splat]))
        if distance < REACH * REACH:
            alpha = opacities[splat] * wp.exp(-0.5 * distance)
            colour += light * alpha * colours[splat]
            light *= 1.0 - alpha
    pixels[row, column, k] = colour


blend_splats = wp.torch_function(blend)


class Splats(torch.nn.Module):
    def __init__(self, count: int, target: torch.Tensor):
        super().__init__()
        self.height, self.width, _ = target.shape
        centres = torch.rand(count, 2) * torch.tensor([self.height, self.width])
        spacing = (self.height * self.width / count) ** 0.5
        self.centres = torch.nn.Parameter(centres)
        self.log_sizes = torch.nn.Parameter((spacing * torch.linspace(0.3, 1.0, count)).log()[:, None].repeat(1, 2))
        self.angles = torch.nn.Parameter(torch.rand(count) * torch.pi)
        self.colours = torch.nn.Parameter(target[centres[:, 0].long(), centres[:, 1].long()].logit(0.02))
        self.opacities = torch.nn.Parameter(torch.zeros(count))

    def forward(self, scale: float = 1.0):
        rows, columns, sizes = self.height // TILE, self.width // TILE, scale * self.log_sizes.exp()
        cos, sin = self.angles.cos(), self.angles.sin()
        axes = torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)
        lists = self.sort_into_tiles(rows, columns, REACH * (axes * sizes[:, :, None]).norm(dim=1))
        looks = axes / sizes[:, :, None], self.colours.sigmoid(), self.opacities.sigmoid()
        pixels = blend_splats(self.centres, *looks, *lists, launch_dims=(rows, columns, TILE * TILE))
        return pixels.view(rows, columns, TILE, TILE, 3).transpose(1, 2).reshape(self.height, self.width, 3)

    @torch.no_grad()
    def sort_into_tiles(self, rows: int, columns: int, radii: torch.Tensor):
        in_row, in_column = (
            (TILE * (torch.arange(count)[:, None] + 0.5) - self.centres[:, axis]).abs() < radii[:, axis] + TILE / 2
            for axis, count in enumerate((rows, columns))
        )
        meets = (in_row[:, None] & in_column).flatten(0, 1)
        return torch.nn.functional.pad(meets.sum(1).cumsum(0), (1, 0)).int(), meets.nonzero()[:, 1].int()


def load(path: str):
    """The image, scaled to a whole number of tiles."""
    image = Image.open(path).convert("RGB")
    width, height = (max(round(side / max(image.size) * LONGEST_SIDE / TILE), 1) * TILE for side in image.size)
    return torch.tensor(np.array(image.resize((width, height))) / 255, dtype=torch.float32)


@torch.no_grad()
def draw(path: str, target: torch.Tensor, splats: Splats, losses: list[float]):
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    *panels, curve = figure.subplots(1, 4)
    images = {"Target": target, f"{len(splats.centres):,} splats": splats(), "Shrunk to a third": splats(scale=1 / 3)}
    for axes, (title, image) in zip(panels, images.items()):
        axes.imshow(image.clamp(0, 1).numpy())
        axes.set(title=title, xticks=[], yticks=[])
    curve.semilogy(losses)
    curve.set(title="Mean squared error", xlabel="iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="by default, the portrait of Grace Hopper that comes with matplotlib")
    parser.add_argument("--splats", type=int, default=2000)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--output", default="gaussian_splats.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    target = load(options.image or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    splats, losses = Splats(options.splats, target), []
    looks = [splats.log_sizes, splats.angles, splats.colours, splats.opacities]
    optimiser = torch.optim.Adam([{"params": [splats.centres], "lr": 0.4}, {"params": looks, "lr": 0.06}])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, options.iterations)
    for _ in (progress := trange(options.iterations)):
        loss = torch.nn.functional.mse_loss(splats(), target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    draw(options.output, target, splats, losses)
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}. Wrote {options.output}")


if __name__ == "__main__":
    main()
