#pragma once

#include_next "worker/tasks/supervised.h"
#include "worker/tasks/task.h"
