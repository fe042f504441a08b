// Moves a tile's scales between dense scratch rows and their places in a layout.
#pragma once

#include "cpu/tiles.h"

namespace gatequant::cpu {

// A tile's dense row scales have a line for each row, and its dense column scales a line for each band; with
// one scale for each square, both have a line for each band and a scale for each square. To be written they
// must hold zeros wherever the layout pads the tile. Reading fills that padding too.
void write_scales(const Geometry& g, const Side& side, const Tile& tile, InLines dense);
void read_scales(const Geometry& g, const Side& side, const Tile& tile, OutLines dense);

}  // namespace gatequant::cpu
