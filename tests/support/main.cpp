// The entry point of the suites without Qt or Torch headers. Its target owns their precompiled header.
#include <gmock/gmock.h>

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
