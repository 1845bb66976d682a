/* What every build knows of a problem, and the parameters that its pack function reads. */
#include <stdlib.h>
#include <string.h>

enum { FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT };
enum { FIRST, SECOND, RESULT };

typedef struct { char kind; int bytes, bits; } Type; /* as in convsmith/core/elements.py */

typedef struct { int64_t span, stride, padding, size, out; } Axis; /* the last two are typical */

typedef struct {
    int direction;
    Type types[3];
    int ranks[3];
    int64_t shapes[3][6];
    int64_t batch, channels, w_rows, w_bytes; /* channels: of the bias */
    int has_residual, relu;                   /* relu: 0, 1, or 6 for ReLU6 */
    int open_axes;                            /* all of them, if it takes any size */
    Axis axes[3];
    int64_t x_channels, y_channels;           /* as stored */
} Problem;

static int is_quantized(const Problem *problem) { return problem->types[FIRST].bytes == 1; }

static size_t parameter_bytes(const Problem *problem) {
    if (problem->direction == BACKWARD_WEIGHT) return 0;
    if (!is_quantized(problem)) return problem->channels * problem->types[FIRST].bytes;
    return 4 * (4 + 2 * problem->channels + problem->w_rows);
}

static int32_t least_of(Type type) { return type.kind == 'i' ? -(1ll << (type.bits - 1)) : 0; }
static int32_t most_of(Type type) { return type.kind == 'f' ? 0 : least_of(type) + (1ll << type.bits) - 1; }
static int fits(int32_t value, Type type) { return value >= least_of(type) && value <= most_of(type); }
static int is_scale(float scale) { return scale > 0 && scale <= 0x1.fffffep127f; }

/* The bias; or for integers the table of convsmith/core/quant.py, which this must match bit for bit. */
static int write_parameters(const Problem *problem, const void *bias, const PUBLIC(quant) *quant, char *to) {
    memset(to, 0, parameter_bytes(problem));
    if (!is_quantized(problem)) {
        if (bias) memcpy(to, bias, parameter_bytes(problem));
        return STATUS(OK);
    }
    static const PUBLIC(quant) none = {0};
    Type out = problem->types[RESULT];
    int is_requantized = out.bytes == 1, is_scaled = is_requantized || out.kind == 'f';
    quant = quant ? quant : &none;
    if ((is_scaled || quant->w_zero_points) && quant->w_count != 1 && quant->w_count != (size_t)problem->w_rows)
        return STATUS(BAD_ARGUMENT);
    int32_t scalars[] = {quant->x_zero_point, is_requantized ? quant->y_zero_point : 0, least_of(out), most_of(out)};
    if (!fits(scalars[0], problem->types[FIRST]) || !fits(scalars[1], out)) return STATUS(BAD_ARGUMENT);
    float y_scale = is_requantized ? quant->y_scale : 1;
    if (is_scaled && !(quant->w_scales && is_scale(quant->x_scale) && is_scale(y_scale)))
        return STATUS(BAD_ARGUMENT);
    for (size_t row = 1; is_scaled && problem->direction == BACKWARD_DATA && row < quant->w_count; row++)
        if (quant->w_scales[row] != quant->w_scales[0]) return STATUS(BAD_ARGUMENT); /* the sum runs over them */
    if (problem->relu) scalars[2] = scalars[1];
    if (problem->relu == 6 && is_requantized) {
        volatile double rounded = 6.0 / quant->y_scale + 0x1p52; /* half to even */
        if (rounded - 0x1p52 < scalars[3] - scalars[1]) scalars[3] = scalars[1] + (int32_t)(rounded - 0x1p52);
    }
    memcpy(to, scalars, sizeof scalars);
    if (bias) memcpy(to + 16, bias, 4 * problem->channels);
    char *scales = to + 16 + 4 * problem->channels, *zero_points = scales + 4 * problem->channels;
    for (int64_t channel = 0; is_scaled && channel < problem->channels; channel++) {
        int64_t row = quant->w_count > 1 ? channel % problem->w_rows : 0;
        float own = quant->w_scales[row];
        double exact = (double)own * quant->x_scale / y_scale;
        float scale = exact < 0x1p64 || !is_requantized ? exact : 0x1p64;
        if (!is_scale(own)) return STATUS(BAD_ARGUMENT);
        memcpy(scales + 4 * channel, &scale, 4);
    }
    for (int64_t row = 0; quant->w_zero_points && row < problem->w_rows; row++) {
        int32_t zero_point = quant->w_zero_points[quant->w_count > 1 ? row : 0];
        if (!fits(zero_point, problem->types[SECOND])) return STATUS(BAD_ARGUMENT);
        memcpy(zero_points + 4 * row, &zero_point, 4);
    }
    return STATUS(OK);
}
