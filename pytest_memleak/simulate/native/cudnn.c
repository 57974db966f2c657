/* cuDNN. Its only effect on memory is the workspaces that it asks torch for.
 *
 * Their sizes depend on the algorithm that it would choose, so they are estimates, and each is
 * reported with its doubt. Every kind of descriptor is the one struct below.
 */
#include "simulator.h"

#define MOST_DESCRIPTORS (1 << 24)
#define MOST_DIMENSIONS 8

enum { FLOAT = 0, DOUBLE = 1, HALF = 2, BFLOAT16 = 9 }; /* of cudnnDataType_t */

struct convolution { size_t tensors, channels; bool is_channels_first, is_grouped; };
struct rnn { int gates, directions, has_bias, input, hidden, output, layers; };

static struct descriptor {
    struct descriptor *next_free;
    int type, dimensions;
    int64_t sizes[MOST_DIMENSIONS], channel_stride;
    size_t workspace;
    bool is_virtual; /* The tensor exists only within a kernel. */
    union { struct convolution convolution; struct rnn rnn; };
} *descriptors, *free_descriptors;

static int create(struct descriptor **out) {
    static size_t made;
    LOCKED;
    if (!descriptors) descriptors = reserve_zeros(MOST_DESCRIPTORS * sizeof *descriptors);
    if (!free_descriptors && made == MOST_DESCRIPTORS) return missing("so many descriptors of cuDNN");
    *out = free_descriptors ?: descriptors + made++;
    free_descriptors = (*out)->next_free;
    **out = (struct descriptor){0};
    return OK;
}

static int destroy(struct descriptor *descriptor) {
    LOCKED;
    if (descriptor) descriptor->next_free = free_descriptors, free_descriptors = descriptor;
    return OK;
}

#define DESCRIPTOR(kind) \
    int cudnnCreate##kind##Descriptor(struct descriptor **out) { return create(out); } \
    int cudnnDestroy##kind##Descriptor(struct descriptor *one) { return destroy(one); }
DESCRIPTOR(Activation) DESCRIPTOR(Convolution) DESCRIPTOR(Dropout) DESCRIPTOR(Filter) DESCRIPTOR(RNN)
DESCRIPTOR(RNNData) DESCRIPTOR(SpatialTransformer) DESCRIPTOR(Tensor) DESCRIPTOR(CTCLoss)

static size_t item_bytes(int type) { return type == DOUBLE ? 8 : type == HALF || type == BFLOAT16 ? 2 : 4; }

static size_t items(const struct descriptor *tensor) {
    size_t count = 1;
    for (int i = 0; i < tensor->dimensions; i++) count *= tensor->sizes[i];
    return count;
}

int cudnnSetTensorNdDescriptor(struct descriptor *tensor, int type, int dimensions, const int *sizes) {
    tensor->type = type, tensor->dimensions = SMALLER(dimensions, MOST_DIMENSIONS);
    for (int i = 0; i < tensor->dimensions; i++) tensor->sizes[i] = sizes[i];
    return OK;
}

int cudnnGetTensorNdDescriptor(const struct descriptor *tensor, int wanted, int *type, int *dimensions, int *sizes) {
    *type = tensor->type, *dimensions = tensor->dimensions;
    for (int i = 0; i < SMALLER(wanted, tensor->dimensions); i++) sizes[i] = tensor->sizes[i];
    return OK;
}

MAKES(cudnnCreate)
size_t cudnnGetVersion(void) { return CUDNN_VERSION_NUMBER; }
size_t cudnnGetCudartVersion(void) { return RUNTIME_VERSION; }
const char *cudnnGetErrorString(int status) { return cudaGetErrorString(status); }
void cudnnGetLastErrorString(char *text, size_t size) { snprintf(text, size, "%s", last_missing); }
GIVES_SECOND(cudnnGetStream, void *, 0)
SUCCEEDS(cudnnDestroy) SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnSetFilterNdDescriptor)
SUCCEEDS(cudnnSetActivationDescriptor) SUCCEEDS(cudnnSetSpatialTransformerNdDescriptor)
SUCCEEDS(cudnnSpatialTfGridGeneratorForward) SUCCEEDS(cudnnSpatialTfGridGeneratorBackward)
SUCCEEDS(cudnnSpatialTfSamplerForward) SUCCEEDS(cudnnSpatialTfSamplerBackward)
SUCCEEDS(cudnnSetCTCLossDescriptorEx) SUCCEEDS(cudnnSetCTCLossDescriptor_v9)

/* ---- Batch norm. What it asks for is a few numbers for each channel, which is left out. */

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    void *handle, int mode, int operations, void *x, void *z, void *y, void *scale, void *activation, size_t *bytes) {
    return *bytes = 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *handle, int mode, int operations, void *x, void *y,
    void *dy, void *dz, void *dx, void *scale, void *activation, size_t *bytes) {
    return *bytes = 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    void *handle, int mode, int operations, void *activation, void *x, size_t *bytes) {
    return *bytes = 0;
}

SUCCEEDS(cudnnBatchNormalizationForwardInference) SUCCEEDS(cudnnBatchNormalizationForwardTrainingEx)
SUCCEEDS(cudnnBatchNormalizationBackwardEx)

/* ---- The graph API, for convolutions and attention.
 *
 * torch builds tensors, an operation, a graph, engines and a plan, each from those before it. So the
 * operation gets a workspace, and every descriptor inherits that of its parts. The second engine
 * needs none: torch falls back on it if the first one's doesn't fit, as it does on a real GPU.
 */

enum { TYPE_DESCRIPTOR = 15, ENGINES = 2 };
enum { /* of cudnnBackendAttributeName_t */
    HEURISTIC_RESULTS = 202, CONFIGURATION_ENGINE = 300, CONFIGURATION_WORKSPACE = 303,
    CONFIGURATION_SHARED_BYTES, PLAN_WORKSPACE = 402,
    FORWARD_W = 703, FORWARD_X, FORWARD_Y, DATA_W = 709, DATA_DX, DATA_DY, FILTER_DW = 715, FILTER_X, FILTER_DY,
    GRAPH_ENGINE_COUNT = 802, TENSOR_TYPE = 901, TENSOR_SIZES, TENSOR_STRIDES, TENSOR_IS_VIRTUAL = 907,
    ENGINE_INDEX = 1301,
};

int cudnnBackendCreateDescriptor(int kind, struct descriptor **out) { return create(out); }
int cudnnBackendDestroyDescriptor(struct descriptor *descriptor) { return destroy(descriptor); }
SUCCEEDS(cudnnBackendExecute)

/* The fastest kernels want channels last, in multiples of four, and cuDNN copies all three tensors
 * into that layout. Published peaks of ResNets and MobileNets bear this out. */
static void add_tensor(struct convolution *to, const struct descriptor *tensor, int role) {
    size_t channels = LARGER(tensor->sizes[1], 1), count = items(tensor);
    to->tensors += count / channels * ROUND_UP(channels, 4) * item_bytes(tensor->type);
    bool is_weight = role == FORWARD_W || role == DATA_W || role == FILTER_DW;
    bool is_input = role == FORWARD_X || role == DATA_DX || role == FILTER_X;
    if (!is_weight && tensor->channel_stride > 1) to->is_channels_first = true;
    if (is_weight || is_input) {
        to->is_grouped = to->channels && to->channels != channels;
        to->channels = channels;
    }
}

static bool is_a_tensor_of_a_convolution(int role) {
    return (role >= FORWARD_W && role <= FORWARD_Y) || (role >= DATA_W && role <= DATA_DY) ||
           (role >= FILTER_DW && role <= FILTER_DY);
}

int cudnnBackendSetAttribute(struct descriptor *to, int name, int type, int64_t count, const void *values) {
    if (name == TENSOR_TYPE) {
        to->type = *(const int *)values;
    } else if (name == TENSOR_SIZES) {
        to->dimensions = SMALLER(count, MOST_DIMENSIONS);
        memcpy(to->sizes, values, to->dimensions * sizeof *to->sizes);
    } else if (name == TENSOR_STRIDES && count > 1) {
        to->channel_stride = ((const int64_t *)values)[1];
    } else if (name == TENSOR_IS_VIRTUAL) {
        to->is_virtual = *(const bool *)values;
    } else if (type == TYPE_DESCRIPTOR) {
        for (struct descriptor *const *part = values; count--; part++) {
            if (!*part) continue;
            if (is_a_tensor_of_a_convolution(name)) add_tensor(&to->convolution, *part, name);
            else if (!(*part)->dimensions) to->workspace += (*part)->workspace;
            /* Attention may add up a gradient in a copy of one of its tensors, in single precision. */
            else if (!(*part)->is_virtual) note_a_workspace("cuDNN", items(*part) * sizeof(float));
        }
    }
    return OK;
}

int cudnnBackendFinalize(struct descriptor *descriptor) {
    const struct convolution *convolution = &descriptor->convolution;
    if (!convolution->tensors) return OK;
    if (convolution->is_channels_first && !convolution->is_grouped) descriptor->workspace = convolution->tensors;
    note_a_workspace("cuDNN", convolution->tensors / 4);
    return OK;
}

int cudnnBackendGetAttribute(const struct descriptor *of, int name, int type, int64_t wanted, int64_t *count, void *values) {
    struct descriptor **parts = values;
    int64_t found = 1;
    if (name == HEURISTIC_RESULTS) {
        found = wanted ? SMALLER(wanted, ENGINES) : ENGINES;
        if (wanted) parts[0]->workspace = of->workspace;
    } else if (name == CONFIGURATION_WORKSPACE || name == PLAN_WORKSPACE) {
        if (wanted) *(int64_t *)values = of->workspace;
    } else if (name == GRAPH_ENGINE_COUNT || name == ENGINE_INDEX) {
        if (wanted) *(int64_t *)values = name == GRAPH_ENGINE_COUNT ? ENGINES : !of->workspace;
    } else if (name == CONFIGURATION_SHARED_BYTES) {
        *(int32_t *)values = 0;
    } else if (name != CONFIGURATION_ENGINE) {
        found = 0; /* It has no notes and no knobs. */
    }
    if (count) *count = found;
    return OK;
}

/* ---- Recurrent layers. */

enum { LSTM = 2, GRU = 3, TRAINING = 1, RANDOM_STATE_BYTES = 48 };

int cudnnSetRNNDescriptor_v8(struct descriptor *to, int algorithm, int cell, int bias, int is_bidirectional,
    int input_mode, int type, int precision, int math, int input, int hidden, int projection, int layers) {
    to->type = type;
    to->rnn = (struct rnn){.gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1, .directions = 1 + is_bidirectional,
        .has_bias = bias != 0, .input = input, .hidden = hidden, .output = projection ?: hidden, .layers = layers};
    return OK;
}

int cudnnSetRNNDataDescriptor(struct descriptor *data, int type, int layout, int length, int batch) {
    return cudnnSetTensorNdDescriptor(data, type, 2, (int[]){length, batch});
}

/* A layer has a matrix for each gate's input, one for each gate's state, and perhaps a projection.
 * Returns the columns of one of them, or 0 if there is no such matrix. */
static size_t columns(const struct rnn *rnn, int layer, int matrix) {
    if (matrix < rnn->gates) return layer < rnn->directions ? rnn->input : rnn->directions * rnn->output;
    if (matrix < 2 * rnn->gates) return rnn->output;
    return matrix == 2 * rnn->gates && rnn->output != rnn->hidden ? rnn->output : 0;
}

/* Returns how many numbers lie before a matrix. Each direction counts as a layer here. */
static size_t matrix_offset(const struct rnn *rnn, int layer, int matrix) {
    size_t offset = 0;
    for (int earlier = 0; earlier <= layer; earlier++)
        for (int i = 0; i < (earlier < layer ? 2 * rnn->gates + 1 : matrix); i++)
            offset += rnn->hidden * columns(rnn, earlier, i);
    return offset;
}

/* The biases come after all the matrices. */
static size_t bias_offset(const struct rnn *rnn, int layer, int bias) {
    size_t before = rnn->has_bias ? 2ul * rnn->gates * layer + bias : 0;
    return matrix_offset(rnn, rnn->layers * rnn->directions, 0) + before * rnn->hidden;
}

int cudnnGetRNNWeightSpaceSize(void *handle, const struct descriptor *of, size_t *bytes) {
    *bytes = bias_offset(&of->rnn, of->rnn.layers * of->rnn.directions, 0) * item_bytes(of->type);
    return OK;
}

int cudnnGetRNNWeightParams(void *handle, const struct descriptor *of, int layer, size_t bytes, char *weights,
    int matrix, struct descriptor *shape, char **at, struct descriptor *bias_shape, char **bias_at) {
    const struct rnn *rnn = &of->rnn;
    size_t item = item_bytes(of->type);
    if (shape) cudnnSetTensorNdDescriptor(shape, of->type, 3, (int[]){1, rnn->hidden, columns(rnn, layer, matrix)});
    if (bias_shape) cudnnSetTensorNdDescriptor(bias_shape, of->type, 3, (int[]){1, rnn->hidden, 1});
    if (at) *at = weights + item * matrix_offset(rnn, layer, matrix);
    if (bias_at) *bias_at = rnn->has_bias ? weights + item * bias_offset(rnn, layer, matrix) : 0;
    return OK;
}

/* Training keeps the gates, the state and the output of every layer at every position, and has a
 * workspace of that size for their gradients. No real figure has been compared with this. */
int cudnnGetRNNTempSpaceSizes(void *handle, const struct descriptor *of, int mode, const struct descriptor *data,
                              size_t *workspace, size_t *reserve) {
    const struct rnn *rnn = &of->rnn;
    size_t layer = items(data) * rnn->directions * rnn->hidden * (rnn->gates + 2) * item_bytes(of->type);
    size_t all = layer * (mode == TRAINING ? rnn->layers : 1);
    if (workspace) *workspace = all;
    if (reserve) *reserve = mode == TRAINING ? all : 0;
    note_a_workspace("cuDNN", layer * rnn->layers + 16 * MIB);
    return OK;
}

GIVES_SECOND(cudnnDropoutGetStatesSize, size_t, model()->multiprocessors * 512ul * RANDOM_STATE_BYTES)
SUCCEEDS(cudnnSetDropoutDescriptor) SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnRNNForward) SUCCEEDS(cudnnRNNBackwardData_v8) SUCCEEDS(cudnnRNNBackwardWeights_v8)

/* ---- The CTC loss keeps two tables, each with a number for each position and each label or gap. */

enum { LONGEST_LABEL = 256 }; /* torch gives no longer one to cuDNN. */

int cudnnGetCTCLossWorkspaceSize_v8(void *handle, int algorithm, void *loss, const struct descriptor *scores,
                                    void *gradients, size_t *bytes) {
    *bytes = 2 * scores->sizes[0] * scores->sizes[1] * (2 * LONGEST_LABEL + 1) * sizeof(float);
    note_a_workspace("cuDNN", *bytes);
    return OK;
}

int cudnnGetCTCLossWorkspaceSize(void *handle, const struct descriptor *scores, void *gradients, void *labels,
    void *label_lengths, void *lengths, int algorithm, void *loss, size_t *bytes) {
    return cudnnGetCTCLossWorkspaceSize_v8(handle, algorithm, loss, scores, gradients, bytes);
}

SUCCEEDS(cudnnCTCLoss) SUCCEEDS(cudnnCTCLoss_v8)
