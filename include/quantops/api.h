#pragma once

// Marks what the kernel library exports. Everything else is hidden.
#define QUANTOPS_API __attribute__((visibility("default")))
