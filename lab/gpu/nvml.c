// NVML, as far as torch uses it to count the devices.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = 8;
  return 0;
}
