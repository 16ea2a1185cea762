# The public API. Type checkers read this file, and so does `lazy_loader` at run time.

from .annotation.annotate import annotate as annotate
from .annotation.labelling import AnnotatedSegment as AnnotatedSegment
from .annotation.outputs import save_segments_csv as save_segments_csv
from .annotation.scoring import evaluate_recordings as evaluate_recordings
from .corpus.inspection import Survey as Survey
from .corpus.inspection import survey as survey
from .corpus.options import CorpusOptions as CorpusOptions
from .corpus.prepare import prepare as prepare
from .corpus.synthetic.corpus import synthetic_corpus as synthetic_corpus
from .data.store import Store as Store
from .errors import UserError as UserError
from .experiments.demo import demo as demo
from .experiments.scaling import measure_scaling as measure_scaling
from .experiments.sweep import sweep as sweep
from .inference.embeddings import Embeddings as Embeddings
from .inference.embeddings import embed as embed
from .inference.embeddings import probe as probe
from .inference.enrollment import enroll as enroll
from .inference.evaluate import Evaluation as Evaluation
from .inference.evaluate import evaluate as evaluate
from .inference.exporting import export as export
from .inference.outputs import save_csv as save_csv
from .inference.outputs import save_elan as save_elan
from .inference.prediction import Match as Match
from .inference.prediction import Prediction as Prediction
from .inference.prediction import get_status as get_status
from .inference.recognizer import Recognizer as Recognizer
from .inference.recognizer import load as load
from .keypoints.extract import extract_keypoints as extract_keypoints
from .modalities.frames import FrameModality as FrameModality
from .modalities.skeleton import SkeletonModality as SkeletonModality
from .models.backbones.base import Backbone as Backbone
from .models.backbones.base import Encoding as Encoding
from .reporting.page import report as report
from .saliency.explain import explain as explain
from .saliency.rendering import Explanation as Explanation
from .training.hosts import join_hosts as join_hosts
from .training.loop import train as train
from .weights.convert import convert as convert

__version__: str
