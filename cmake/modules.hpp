// Most extension modules include these headers. They are compiled once, since parsing them takes
// longer than compiling a small module.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

#include <ios>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "api/error.hpp"
#include "coordinator/core/requests.hpp"
#include "merge/merge.hpp"
#include "table/table.hpp"
#include "transports/stream/link.hpp"
#include "wire/codec.hpp"
