"""A TrainJob's `seq2seq` section."""

from pydantic import Field

from stoker_api.base import Location, Model, Name, Rule
from stoker_api.lora import Lora


class Seq2Seq(Model):
    """Fine-tune an encoder-decoder text model on pairs of texts."""

    rules = (
        Rule(
            "!(has(self.validation) && has(self.validationFraction))",
            "set validation or validationFraction, not both",
        ),
        Rule(
            "has(self.sourceLanguage) == has(self.targetLanguage)",
            "set both sourceLanguage and targetLanguage, or neither",
        ),
    )

    model: Location
    """A hub id or a folder that AutoModelForSeq2SeqLM loads, with its tokenizer."""
    train: Location
    """The training pairs: a JSON Lines, JSON, CSV, TSV or Parquet file, gzipped or not, or a
    pattern such as `data/train-*.parquet`. On a volume, or at an s3://, gs://, az:// or
    hf://datasets/ address."""
    validation: Location | None = None
    """The pairs to evaluate on, named as `train` is."""
    validation_fraction: float | None = Field(None, gt=0, lt=1)
    """Evaluate on this share of the training pairs instead, and do not train on them."""
    column_names: list[Name] | None = Field(None, min_length=2, max_length=256)
    """For CSV and TSV files without a header row: a name for each column, in order, such as
    `[source, target]`. Their first line is then a pair."""
    source_column: Name = "source"
    """The column with the model's input. Dots reach into nested columns: `translation.en`."""
    target_column: Name = "target"
    """The column with the text that the model should write."""
    prefix: str = Field("", max_length=4096)
    """Put before every source, such as `summarize: `."""
    source_language: Name | None = None
    """For mBART, M2M100 and NLLB: the sources' language code, such as `en_XX`."""
    target_language: Name | None = None
    """For mBART, M2M100 and NLLB: the targets' language code."""
    max_source_length: int | None = Field(None, ge=4, le=1_000_000)
    """Cut longer sources to this many tokens. By default 1024, or the model's limit if lower."""
    max_target_length: int | None = Field(None, ge=4, le=1_000_000)
    """Cut longer targets to this many tokens. By default 1024, or the model's limit if lower."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Replaces the model's dropout rate. 0 turns every kind of dropout in the model off."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each target's probability that is spread over the vocabulary."""
    lora: Lora | None = None
    """Train adapters instead of the whole model."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
