/* Advice that errors of both the CLI and the daemon give. */
#pragma once

#define SP_HOW_TO_EXPORT_ANY_BATCH                                                                 \
    "For a batch that can change, export with dynamic_shapes={'input_ids': {0: "                   \
    "torch.export.Dim('batch')}}, naming each input that has rows"
