/* GeGLU, then INT8, from C: ask for the output's shape, allocate it, run. */
#include <gatequant/gatequant.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  const float values[2][4] = {{1, 2, 3, 4}, {-1, 8, 5, -0.5F}}; /* two gates, then two ups */
  const float factors[2] = {10, 10};
  const gq_tensor x = gq_matrix(values, GQ_FLOAT32, 2, 4);
  const gq_tensor scale = gq_vector(factors, GQ_FLOAT32, 2);

  gq_tensor out = {0};
  gq_status status = gq_gate_gelu_quant_outputs(&x, &scale, NULL, &out);
  if (status == GQ_OK) {
    out.data = malloc((size_t)gq_tensor_bytes(&out));
    status = gq_gate_gelu_quant(&x, &scale, NULL, &out, NULL);
  }
  if (status == GQ_OK) {
    const int8_t* y = out.data;
    printf("%d %d\n%d %d\n", y[0], y[1], y[2], y[3]);
  } else {
    fprintf(stderr, "%s\n", gq_last_error());
  }
  free(out.data);
  return status;
}
