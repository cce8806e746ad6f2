#pragma once

#include_next "worker/tasks/one_model_task.h"
#include "worker/tasks/task.h"
