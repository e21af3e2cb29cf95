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

struct Grid {
  unsigned blocks, threads, shared_bytes, cluster;
};
void launch(void (*body)(const void*), const void* arguments, const Grid& grid);

void arrive_in_cluster();
void wait_for_cluster();
unsigned char* in_block(unsigned rank, unsigned char* at);

void sync_block();
void sync_warp();
void sync_warps(int warps, int name = 1);
void signal_warps(int warps, int name);
unsigned long long shuffle(unsigned long long value, int lane);
enum Operand { kF16, kBF16, kTF32 };
void mma(Operand type, const unsigned* a, const unsigned* b, float* c);
struct Descriptor {
  unsigned start;
  unsigned short group_bytes, leading_bytes;
};
struct Wgmma {
  Operand type;
  Descriptor b;
  bool transposes_b;
  float* d;
  int n8s;
  Descriptor shared_a;  // It is all zeros if A is in registers.
  unsigned a[4];
  int batch;
};
void start_wgmma(Wgmma wgmma);
void wgmma_commit();
void wgmma_wait(int running);
void load_matrices(unsigned* words, const unsigned char* row, bool transposes);

void init_barrier(void* barrier, int arrivals);
void arrive(void* barrier, int expected_bytes);
void count_bytes(void* barrier, int bytes);
bool phase_is_over(void* barrier, unsigned parity);
void wait_for_phase(void* barrier, unsigned parity);
void copy_async(unsigned char* to, const unsigned char* from, int bytes);
void arrive_after_copies(void* barrier);
void wait_for_copies();
void tma_load_bulk(unsigned char* to, const unsigned char* from, int bytes, void* barrier);
struct Matrix {
  const unsigned char* start;
  long long stride, rows, length, box_rows;
};
void tma_load_2d(unsigned char* to, const Matrix& matrix, int k, int row, void* barrier);

extern "C" float widen(bool bf16, unsigned bits);
extern "C" unsigned narrow(bool bf16, double value);
unsigned fma_pair(bool bf16, unsigned a, unsigned b, unsigned c);
unsigned byte_perm(unsigned low, unsigned high, unsigned selector);

}  // namespace emulator
