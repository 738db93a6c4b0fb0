"""A library's header, and a short program that uses it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from benday.cpu.library.abi import MOST_AXES, Purpose
from benday.cpu.library.contents import Contents, Entry, Tensor

HEADER_MARK, EXAMPLE_MARK = b"/* Exported by Benday ", b"Each export writes this file anew"
"""Near the start of each, which shows that it is no file of the user's."""
_HEADER = """\
/* Exported by Benday for the processor {cpu}. Link with: cc main.c lib{name}.a -lm -lpthread */
#ifndef BENDAY_{name}_H
#define BENDAY_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef BENDAY_TENSOR
#define BENDAY_TENSOR
/* Dense, with the last axis contiguous. The caller owns the data. */
typedef struct {{ void *data; int64_t rank; int64_t shape[{axes}]; }} benday_tensor;
#endif

typedef struct {name}_session {name}_session;

/* NULL on failure. With threads 0, it uses all CPUs that it may. */
{name}_session *{name}_open(const char *weights, int threads);
void {name}_close({name}_session *);
/* Why the last call failed. For NULL: why this thread's {name}_open did. */
const char *{name}_error({name}_session *);

{run}
/* Fills in the outputs' shapes. 0 means success, here and below. */
int {name}_shapes({name}_session *, const benday_tensor *inputs, benday_tensor *outputs);
int {name}_run({name}_session *, const benday_tensor *inputs, benday_tensor *outputs);
{more}
#ifdef __cplusplus
}}
#endif
#endif
"""
_STATE = """
typedef struct {name}_state {name}_state;

/* A tensor that grows has room for `capacity` rows. NULL on failure. */
{name}_state *{name}_state_new({name}_session *, int64_t capacity);
int {name}_state_truncate({name}_state *, int64_t length);
void {name}_state_free({name}_state *);

{ports}
int {name}_state_shapes({name}_session *, {name}_state *,
    const benday_tensor *inputs, benday_tensor *outputs);
int {name}_run_state({name}_session *, {name}_state *,
    const benday_tensor *inputs, benday_tensor *outputs);
"""
_TRAINING = """
{ports}
/* `loss` gets the loss before the update. A step that fails changes nothing. */
int {name}_step({name}_session *, const benday_tensor *inputs, float learning_rate, float *loss);
/* A weights file with all that has been trained, for {name}_open or Python's load_exported. */
int {name}_save({name}_session *, const char *path);
"""
_EXAMPLE = """\
/* cc example.c lib{name}.a -lm -lpthread && ./a.out {name}.weights
 * Each export writes this file anew, so copy it before you edit it. */
#include <stdio.h>
#include <stdlib.h>

#include "{name}.h"

enum {{ INPUTS = {inputs}, OUTPUTS = {outputs} }};

/* Each element's lowest byte is `first`, and the others are 0. */
static void allocate(benday_tensor *tensor, size_t itemsize, char first) {{
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
    tensor->data = calloc(count + 1, itemsize);
    for (size_t n = 0; tensor->data && n < count; n++) ((char *)tensor->data)[n * itemsize] = first;
}}

int main(int argc, char **argv) {{
    {name}_session *session = {name}_open(argc > 1 ? argv[1] : "{name}.weights", 0);
    if (!session) {{
        fprintf(stderr, "%s\\n", {name}_error(NULL));
        return 1;
    }}

    /* Your data go in place of these zeros and ones. The header has each tensor's type. */
    static benday_tensor inputs[INPUTS + 1], outputs[OUTPUTS];
{feeds}
    int status = {name}_shapes(session, inputs, outputs);
    if (!status) {{
{results}
        status = {name}_run(session, inputs, outputs);
    }}
    for (int n = 0; n < OUTPUTS && !status; n++) {{
        printf("output %d has the shape", n);
        for (int axis = 0; axis < outputs[n].rank; axis++)
            printf(" %lld", (long long)outputs[n].shape[axis]);
        printf("\\n");
    }}
{step}    if (status) fprintf(stderr, "%s\\n", {name}_error(session));

    for (int n = 0; n < INPUTS; n++) free(inputs[n].data);
    for (int n = 0; n < OUTPUTS; n++) free(outputs[n].data);
    {name}_close(session);
    return status;
}}
"""
_STEP = """\
    for (int step = 0; step < 3 && !status; step++) {{
        float loss;
        status = {name}_step(session, inputs, 0.001f, &loss);
        if (!status) printf("loss %g\\n", loss);
    }}
"""


def _quoted(text: object) -> str:
    """As JSON in ASCII, in which nothing ends a comment or is a trigraph."""
    return re.sub(r"\*|\?(?=\?)", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text))


def _ports(entry: Entry) -> str:
    lines = [
        f" * {kind}[{position}]: {_quoted(x.name)}, {x.dtype.name} {_quoted(x.shape)}\n"
        for kind, tensors in (("inputs", entry.inputs), ("outputs", entry.outputs))
        for position, x in enumerate(tensors)
    ]
    return f"/*\n{''.join(lines)} */"


def header(name: str, contents: Contents, cpu: str) -> str:
    entries = contents.entries
    more = [
        template.format(name=name, ports=_ports(entries[purpose]))
        for purpose, template in ((Purpose.RUN_STATE, _STATE), (Purpose.STEP, _TRAINING))
        if purpose in entries
    ]
    if contents.no_state:
        more.append(f"\n/* It has no state: {_quoted(contents.no_state)} */\n")
    run = _ports(entries[Purpose.RUN])
    return _HEADER.format(name=name, cpu=cpu, axes=MOST_AXES, run=run, more="".join(more))


def _feed(position: int, tensor: Tensor, shape: Sequence[int]) -> str:
    sizes, given = ", ".join(map(str, shape)) or "0", f"inputs[{position}]"
    lines = [
        f"/* {_quoted(tensor.name)} */",
        f"{given} = (benday_tensor){{NULL, {len(shape)}, {{{sizes}}}}};",
        f"allocate(&{given}, {tensor.dtype.itemsize}, {int(tensor.dtype.kind in 'iu')});",
    ]
    return "".join(f"    {line}\n" for line in lines)


def example(name: str, contents: Contents) -> str:
    run = contents.entries[Purpose.RUN]
    fed = contents.entries.get(Purpose.STEP, run)
    results = (
        f"        allocate(&outputs[{position}], {tensor.dtype.itemsize}, 0);"
        for position, tensor in enumerate(run.outputs)
    )
    return _EXAMPLE.format(
        name=name,
        inputs=len(fed.inputs),
        outputs=len(run.outputs),
        feeds="".join(map(_feed, range(len(fed.inputs)), fed.inputs, fed.example)),
        results="\n".join(results),
        step="" if fed is run else _STEP.format(name=name),
    )
