"""The EncodeJob's spec."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, WithJsonSchema
from pydantic_core import PydanticCustomError

from stoker_api.base import Immutable, Location, Model, Name, OutputLocation, Rule
from stoker_api.encoder import EncoderSpec
from stoker_api.workers import JobSpec

Side = Annotated[int, Field(ge=8, le=8192)]
FrameCount = Annotated[
    int,
    Field(ge=1, le=1025),
    Rule("self % 4 == 1", "must be one more than a multiple of 4, such as 17, 49 or 81"),
]
_MAX_FPS = 1000


def _frame_rate(value: Any) -> float | str:
    if value == "source":
        return "source"
    if type(value) in (int, float) and 0 < value <= _MAX_FPS:
        return float(value)
    raise PydanticCustomError("fps", "must be source, or a rate above 0 and at most 1000")


# A CRD has no type for "a fraction or a word". Without a type, each limit below holds for the
# values of its own kind, and the contradictory ones rule out the other kinds.
FrameRate = Annotated[
    float | Literal["source"],
    PlainValidator(_frame_rate),
    WithJsonSchema(
        {
            "x-kubernetes-preserve-unknown-fields": True,
            "exclusiveMinimum": 0,
            "maximum": _MAX_FPS,
            "pattern": "^source$",
            "allOf": [
                {"not": {"enum": [True, False]}},
                {"minItems": 1, "maxItems": 0, "minProperties": 1, "maxProperties": 0},
            ],
        }
    ),
]


class GenerateCaption(Model):
    """A vision-language model captions the samples that have none. The captions are kept in the
    output's captions/, where they may be corrected, and are not made again."""

    model: Location
    """A hub id or a folder, of a model that transformers runs without code of the model's own."""
    prompt: str | None = Field(None, min_length=1, max_length=4096)
    """What the model is asked. By default, to describe the sample in one or two sentences."""
    max_tokens: int = Field(128, ge=1, le=2048)
    """The longest caption. One that is cut loses its unfinished sentence."""


class Caption(Model):
    """Where each sample's caption comes from. By default: a table's caption, text or prompt
    column, and without one the .txt or .caption file beside the media file."""

    rules = (
        Rule(
            "[has(self.column), has(self.file), has(self.text), self.fileName]"
            ".filter(given, given).size() <= 1",
            "set only one of column, file, text and fileName",
        ),
    )

    column: Name | None = None
    """A column of the metadata table."""
    file: Location | None = None
    """A template for a text or JSON file's path under the source: "captions/{stem}.txt"."""
    key: Name | None = None
    """The key that holds the caption in a JSON file; a.b for a nested one. Without `file`, the
    .json file beside the media file is read."""
    text: str | None = Field(None, max_length=4096)
    """One caption for every sample. It may be empty."""
    file_name: bool = False
    """Use the media file's name, without its extension and with spaces for underscores."""
    prefix: str = Field("", max_length=4096)
    """Put before every caption exactly as given, so end it with a space or ", "."""
    missing: Literal["skip", "fail", "empty"] = "skip"
    """For a sample whose caption is absent or blank: skip it, count it as failed, or encode it
    with the prefix alone."""
    per_line: bool = False
    """Each line of a caption is a caption of its own, with the prefix. They take turns over the
    epochs."""
    generate: GenerateCaption | None = None
    """Caption the samples that have none."""


class Source(Model):
    """The media and captions. Templates take a table's columns, as in "{video path}", and the
    media file's {path}, {dir}, {name} and {stem}."""

    rules = (
        Rule("!has(self.file) || !has(self.streams)", "set file or streams, not both"),
        Rule(
            "!has(self.file) || has(self.metadata) || has(self.layout)",
            "file needs a metadata table, or a layout with columns",
        ),
        Rule(
            "!has(self.streams) || has(self.metadata) || has(self.include) || has(self.layout)",
            "streams needs a metadata table, or include to select one file of each sample",
        ),
        Rule("!has(self.references) || !has(self.streams)", "set references or streams, not both"),
        Rule(
            "!has(self.references) || has(self.metadata) || has(self.include) || has(self.layout)",
            "references needs a metadata table, or include to select each sample's target",
        ),
        Rule(
            "!has(self.caption) || !has(self.caption.column) || has(self.metadata)"
            " || has(self.layout)",
            "caption.column needs a metadata table, or a layout with columns",
        ),
        Rule(
            "!has(self.caption) || !has(self.caption.key)"
            " || !(has(self.caption.column) || has(self.caption.text) || self.caption.fileName)",
            "caption.key goes only with caption.file",
        ),
        Rule(
            "!has(self.layout) || !has(self.metadata)"
            " || self.layout == 'imagefolder' || self.layout == 'fastvideo'",
            "metadata goes only with the layouts imagefolder and fastvideo",
        ),
    )

    path: Location
    """A folder, an s3://, gs:// or az:// prefix, or hf://datasets/OWNER/NAME[@revision][/path].
    It holds media files, or tar or Parquet shards of them."""
    layout: (
        Literal["folder", "kohya", "imagefolder", "fastvideo", "webdataset", "parquet"] | None
    ) = None
    """How the data is kept. By default it is found out, and a source that can be read in two ways
    is refused."""
    metadata: Location | None = None
    """A table with a row for each sample, relative to `path`: CSV, TSV, JSON, JSON Lines or
    Parquet."""
    include: Annotated[list[Location], Field(min_length=1, max_length=64)] | None = None
    """Take only the files whose paths under the source match one of these: "train/*.mp4"."""
    exclude: Annotated[list[Location], Field(max_length=64)] | None = None
    """Leave out the files whose paths under the source match one of these: "masks/*"."""
    id: Location | None = None
    """A template for the sample's id. Defaults to the file's path under the source."""
    file: Location | None = None
    """A template for the media file's path. Defaults to the table's file_name, file, path, video
    or image column."""
    streams: (
        Annotated[
            dict[str, Location],
            Field(min_length=1, max_length=8),
            Rule(
                "self.all(name, name.matches('^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$'))",
                "a stream's name may hold only letters, digits, _ and -",
            ),
        ]
        | None
    ) = None
    """Several media files for each sample: a template for each, by name. Every stream gets its
    own dataset, with the same ids and shapes."""
    references: Annotated[list[Location], Field(min_length=1, max_length=8)] | None = None
    """For editing models: a template for each picture that the model is given, such as
    "before/{name}". Each keeps a shape of its own. A blank cell of a table leaves that one out."""
    mask: Location | None = None
    """A template for a picture that says what counts in the loss: "masks/{stem}.png". White
    counts, and black does not. A sample without one counts whole. Defaults to OneTrainer's
    NAME-masklabel.png beside the media file."""
    caption: Caption = Caption()
    """Where each sample's caption comes from."""


class Size(Model):
    """The size of the encoded pictures: fixed, or aspect buckets of about equal area."""

    rules = (
        Rule("has(self.width) == has(self.height)", "set both width and height"),
        Rule("!has(self.width) || !has(self.resolution)", "set width and height, or resolution"),
        Rule("!has(self.width) || !has(self.multipleOf)", "multipleOf is for aspect buckets"),
        Rule(
            "!has(self.resolutions) || !(has(self.width) || has(self.resolution))",
            "set resolutions without resolution, width and height",
        ),
    )

    width: Side | None = None
    """A fixed width, in pixels."""
    height: Side | None = None
    """A fixed height, in pixels."""
    resolution: Side | None = None
    """Aspect buckets of about this many pixels squared. Without any size, the model's own."""
    resolutions: Annotated[list[Side], Field(min_length=1, max_length=8)] | None = None
    """Several resolutions. Every sample is encoded at each, and trains at each once an epoch."""
    multiple_of: Annotated[int, Field(ge=8, le=512)] | None = None
    """A bucket's sides are multiples of this. Defaults to 32 for video and 64 for photos."""
    fit: Literal["crop", "stretch"] = "crop"
    """How a picture of another shape is fitted: cropped at its centre, or stretched."""
    min_source: int = Field(0, ge=0)
    """Skip files whose shorter side has fewer pixels than this."""
    crops: int = Field(1, ge=1, le=16)
    """Crops of each image: the centred one, then seeded ones of 85 to 95% of its sides. Training
    takes one variant of an image each epoch."""
    flip: bool = False
    """Also encode each crop of an image mirrored."""


class Video(Model):
    """Which frames of a video are encoded."""

    rules = (
        Rule("!has(self.frames) || !has(self.frameBuckets)", "set frames or frameBuckets"),
        Rule(
            "!has(dyn(self).fps) || self.window != 'uniform'",
            "a uniform window spans the whole video, so it takes no fps",
        ),
        Rule("!has(self.maxChunks) || self.window == 'chunk'", "maxChunks needs window: chunk"),
    )

    frames: FrameCount | None = None
    """Frames in each clip. Defaults to 81."""
    frame_buckets: Annotated[list[FrameCount], Field(min_length=1, max_length=32)] | None = None
    """Several clip lengths: a video takes the longest that it fills."""
    fps: FrameRate | None = None
    """A rate to resample to, by timestamp, or `source` to take the frames as they come. By default
    a video that is faster than the model is resampled to the model's rate."""
    window: Literal["head", "center", "uniform", "chunk"] = "head"
    """The first frames, the middle ones, frames spread from first to last, or one clip after
    another."""
    max_chunks: Annotated[int, Field(ge=1, le=256)] | None = None
    """Take only this many chunks of a video. Without it, a video of over 256 chunks fails."""
    short: Literal["skip", "repeatLast"] = "skip"
    """For a video that fills no clip: skip it, or repeat its last frame."""
    untagged_color: Literal["bt601", "bt709"] = "bt601"
    """The colour matrix of a video that names none. ffmpeg assumes bt601; most HD is bt709."""

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.frame_buckets or [self.frames or 81])))


class Decoding(Model):
    """Limits on reading media. They do not change what a good file encodes to."""

    processes: int | None = Field(None, ge=1, le=128)
    """Decoders for each worker process. Defaults to its share of the node's CPUs."""
    timeout_seconds: int = Field(60, ge=1)
    """A file fails when its decoder makes no progress for this long."""
    max_pixels: int = Field(128_000_000, ge=1, le=2_000_000_000)
    """A file fails, undecoded, when one of its pictures has more pixels than this."""


class EncodeOutput(Model):
    """Where the dataset goes."""

    path: OutputLocation
    """A folder, or an s3://, gs:// or az:// prefix. A later job with the same path encodes only
    what changed."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The stored tensors' type. auto loses nothing: latents are float32, and text embeddings keep
    the type that made them, except where FastVideo, which reads only float32, may be the reader."""


class EncodeJobSpec(JobSpec):
    """What to encode."""

    rules = (
        *JobSpec.rules,
        Rule(
            "!has(self.source.references) || (self.size.crops == 1 && !self.size.flip)",
            "size.crops and size.flip would move a target away from its source.references",
        ),
        Rule(
            "!has(self.source.references) || !has(self.size.resolutions)",
            "source.references are fitted to one size: set size.resolution, not size.resolutions",
        ),
    )

    source: Annotated[Source, Immutable]
    """The media and their captions."""
    model: Annotated[EncoderSpec, Immutable]
    """The models that encode."""
    size: Annotated[Size, Immutable] = Size()
    """The size of the encoded pictures."""
    video: Annotated[Video, Immutable] = Video()
    """Which frames of a video are encoded."""
    output: Annotated[EncodeOutput, Immutable]
    """Where the dataset goes."""
    decoding: Decoding = Decoding()
    """Limits on reading media."""
    max_failures: Annotated[
        int | str,
        Rule(
            "type(self) == int ? self >= 0 : self.matches('^([0-9]+|[0-9]+([.][0-9]+)?%)$')",
            'must be a count, or a percentage such as "1%"',
        ),
    ] = "1%"
    """With more failed samples than this count or percentage, the job encodes the rest and then
    fails."""
    allow_removals: bool = False
    """Let a rerun remove over half of the output's rows, which a half-mounted source would do."""

    def failures_allowed(self, samples: int) -> int:
        limit = str(self.max_failures)
        return int(samples * float(limit[:-1]) / 100) if limit.endswith("%") else int(limit)
