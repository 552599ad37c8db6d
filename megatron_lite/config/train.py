"""Everything that describes a training run."""

from dataclasses import dataclass, field

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.checkpoint import CheckpointConfig, ExitConfig
from megatron_lite.config.sections.data import DataConfig
from megatron_lite.config.sections.export import ExportConfig
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.config.sections.flavor import FlavorConfig
from megatron_lite.config.sections.logging import LoggingConfig
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.sections.optimizer import OptimizerConfig
from megatron_lite.config.sections.parallel import ParallelConfig, PrecisionConfig
from megatron_lite.config.sections.schedule import ScheduleConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig


@dataclass(frozen=True)
class TrainConfig:
    """Pretrain, continue or fine-tune a model."""

    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    exit: ExitConfig = field(default_factory=ExitConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    finetuning: FinetuneConfig = field(default_factory=FinetuneConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    megatron: FlavorConfig = field(default_factory=FlavorConfig)
