"""What a decoder did to a file beyond cropping and scaling it."""

from enum import StrEnum


class Alteration(StrEnum):
    """A dataset's index stores these values, so they must keep their meaning."""

    RECOLOURED = "recoloured"  # from a colour profile or wide primaries to sRGB
    UNREADABLE_PROFILE = "unreadableProfile"
    RETAGGED = "retagged"  # its frames name no colours, so they take the container's
    TONE_MAPPED = "toneMapped"
    UNTAGGED_HD = "untaggedHd"
    OVER_WHITE = "overWhite"
    FLATTENED_FIRST = "flattenedFirst"  # a video frame went over white before it was scaled
    FULL_CHROMA = "fullChroma"  # its chroma was upsampled, so that it could be cropped
    DEINTERLACED = "deinterlaced"
    RESHAPED = "reshaped"  # its frames change shape midway
    RETIMED = "retimed"  # its timestamps jump, or are not those of its frames
    RESAMPLED = "resampled"  # to the model's frame rate
    BELOW_RATE = "belowRate"  # slower than the model, and taken as it comes
    RESAMPLED_TO_PAIR = "resampledToPair"  # to the rate that its sample's streams share
    CUT_TO_PAIR = "cutToPair"  # it ends where its sample's shortest stream does
    FIRST_FRAME = "firstFrame"  # of an animation, for a model that takes only images
    NO_VARIANTS = "noVariants"  # a video, which gets no extra crops and no flip


# Decoder revision 1 did none of these, so its pixels are wrong for a file that needs one.
NEW_IN_REVISION_2 = frozenset(
    {
        Alteration.RECOLOURED,
        Alteration.RETAGGED,
        Alteration.FLATTENED_FIRST,
        Alteration.FULL_CHROMA,
        Alteration.DEINTERLACED,
        Alteration.RESHAPED,
        Alteration.RETIMED,
    }
)
