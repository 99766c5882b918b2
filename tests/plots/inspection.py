"""Reading numbers and words back from a picture."""


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def get_marker_positions(ax, marker="o"):
    """The positions of all markers of one shape."""
    return [
        tuple(xy) for line in ax.lines if line.get_marker() == marker for xy in line.get_xydata()
    ]


def render_axes(ax):
    ax.figure.canvas.draw()
    return ax
