#pragma once

#include_next "loader/formats/splits.h"
#include "loader/text/files.h"
