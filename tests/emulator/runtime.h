// What emulated kernels ask of runtime.cpp, which is built once and with full optimization.
#pragma once

namespace emulator {

struct Thread {
  struct Index {
    unsigned x;
  } thread, block, block_size, grid_size;
  unsigned char* shared;
};
extern Thread* running;

void launch(void (*body)(const void*), const void* arguments, int blocks, int threads,
            int shared_bytes);

void sync_block();
void sync_warp();
unsigned long long shuffle(unsigned long long value, int lane);
void mma(bool bf16, const unsigned* a, const unsigned* b, float* c);
void load_matrices(unsigned* words, const unsigned char* row);

void init_barrier(void* barrier, int arrivals);
void arrive(void* barrier, int expected_bytes);
bool phase_is_over(void* barrier, unsigned parity);
void copy_async(unsigned char* to, const unsigned char* from, int bytes);
void arrive_after_copies(void* barrier);
void copy_bulk(unsigned char* to, const unsigned char* from, int bytes, void* barrier);

float widen(bool bf16, unsigned bits);
unsigned round(bool bf16, double value);

}  // namespace emulator
