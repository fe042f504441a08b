// Moves a tile's scales between dense scratch rows and their places in a layout.
#pragma once

#include "cpu/tiles.h"

namespace gatequant::cpu {

// A tile's dense row scales have a line for each row, and its
// dense column scales a line for each band. To be written they must hold zeros up to the whole slab's
// lines, and up to the layout's padding along each line.
void write_row_scales(const MxGeometry& g, const GroupTile& tile, InLines dense, uint8_t* scales);
void write_col_scales(const MxGeometry& g, const GroupTile& tile, InLines dense, uint8_t* scales);

// These fill the same padding.
void read_row_scales(const MxGeometry& g, const GroupTile& tile, OutLines dense, const uint8_t* scales);
void read_col_scales(const MxGeometry& g, const GroupTile& tile, OutLines dense, const uint8_t* scales);

}  // namespace gatequant::cpu
