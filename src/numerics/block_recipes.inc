// The float32 recipes for rounding to an element format, for scales that are not powers of two, and for the
// scale search. Included as recipes.inc is, for a `Float` that also has:
//   binade(a)          a with its sign and mantissa cleared
//   with_sign(a, b)    a's magnitude and b's sign

// ---- Elements ----

// The nearest multiple of grid.step * binade, ties to even: a float near 1.5 * 2^23 steps has no bits left
// for a part of a step.
GQ_RECIPE Float nearest_step(const Grid& grid, Float binade, Float value) {
  const float magic = 0x1.8p23F * grid.step;
  return fused(binade, splat(-magic), fused(binade, splat(magic), value));
}

// The value of the format that `value` rounds to, saturated; anything for a NaN. `random` is from 0 to 255.
GQ_RECIPE Float snap(const Grid& grid, Rounding rounding, Float value, Float random) {
  const Float v = clamp_magnitude(value, splat(grid.largest));
  const Float unit = most(binade(v), splat(grid.smallest_normal));
  Float snapped{};
  switch (rounding) {
    case Rounding::kRint: snapped = nearest_step(grid, unit, v); break;
    case Rounding::kStochastic: {
      // Less than half a step either way, so the format's own values stay as they are.
      const Float offset = fused(random, splat(grid.step / 256), splat(grid.step * (-127.5F / 256)));
      snapped = nearest_step(grid, unit, fused(unit, offset, v));
      break;
    }
    case Rounding::kFloor: {
      const Float nearest = nearest_step(grid, unit, v);
      snapped = if_less(v, nearest, fused(unit, splat(-grid.step), nearest), nearest);
      break;
    }
    case Rounding::kAway: {
      const Float nearest = nearest_step(grid, unit, magnitude(v));
      snapped = if_less(magnitude(v) - nearest, unit * splat(grid.step / 2), nearest,
                        fused(unit, splat(grid.step), nearest));
      break;
    }
  }
  return with_sign(snapped, v);
}

// Where value * factor underflows, rounding to floor must still see a negative number.
GQ_RECIPE Float scaled_by(Rounding rounding, Float value, Float factor) {
  const Float product = value * factor;
  if (rounding != Rounding::kFloor) return product;
  return if_less(value, splat(0), least(splat(-1) * least(factor, splat(0x1p-126F)), product), product);
}

// ---- Scales. Each is NaN for a block that is not finite. ----

GQ_RECIPE Float float_scale(const Grid& grid, bool round_up, Float amax) {
  Float scale = amax / splat(grid.largest);
  if (round_up) {
    // To a power of two. A subnormal is lifted first, so that it has an exponent.
    const Float lifted = scale * if_less(scale, splat(1), splat(0x1p24F), splat(1));
    const Float below = binade(lifted);
    scale =
        if_less(below, lifted, below + below, below) * if_less(scale, splat(1), splat(0x1p-24F), splat(1));
  }
  return if_less(amax, splat(INFINITY), scale, splat(NAN));
}

// NVFP4's E4M3 block scale, as its value.
GQ_RECIPE Float two_level_scale(const GlobalScale& global, Float amax) {
  const float per_amax = global.encode * (1.0F / 6);
  const Float scale = snap(e4m3_grid(), Rounding::kRint, amax * splat(per_amax), splat(0));
  // The product is 0, or NaN if amax or the global scale is not finite.
  return if_less(amax * splat(per_amax * 0), splat(1), scale, splat(NAN));
}

// What a block's values are multiplied by, under a power of two or under NVFP4's two scales.
GQ_RECIPE Float factor_for(const GlobalScale& global, Float scale) {
  return if_less(splat(0), scale, least(splat(1) / (scale * splat(global.decode)), splat(FLT_MAX)), scale);
}

// ---- The scale search ----
//
// It tries search_candidates() scales, from the lowest up, and a candidate wins unless its error is greater
// than the best so far. A block's error is summed in order, from 0. A square block's is summed down each
// column, and then across the columns from the left. A NaN scale stays.

struct Search {
  bool two_level;
  Float next;  // the next candidate, which may be out of range
  Float unit;  // errors are those of value * unit, which keeps their squares within float32

  struct Candidate {
    Float scale;
    Float factor;
    Float weight;  // an element times this is in units
  };

  // `scale` is the block's without a search. For powers of two, `global` is all ones.
  static GQ_RECIPE Search around(bool two_level, const GlobalScale& global, Float scale) {
    if (!two_level) return {false, scale * splat(0.5F), splat(1) / scale};
    for (int i = 0; i < 3; ++i) scale = scale - e4m3_step(scale * splat(31.0F / 32));
    return {true, scale, splat(global.encode)};
  }

  GQ_RECIPE Candidate take(const GlobalScale& global) {
    // A scale of 0 never beats the least that is not.
    const Float scale =
        two_level ? least(most(next, splat(0x1p-9F)), splat(448)) : most(next, splat(0x1p-127F));
    next = next + (two_level ? e4m3_step(next) : next);
    return {scale, factor_for(global, scale), two_level ? scale : scale * unit};
  }

  static GQ_RECIPE Float e4m3_step(Float value) {
    return most(binade(value), splat(e4m3_grid().smallest_normal)) * splat(e4m3_grid().step);
  }
};

// `in_units` is value * unit. Rounding to nearest skips snap()'s last step, as a zero's sign is no error.
GQ_RECIPE Float add_error(const Grid& grid, Rounding rounding, const Search::Candidate& candidate,
                          Float value, Float in_units, Float sum) {
  const Float scaled = clamp_magnitude(scaled_by(rounding, value, candidate.factor), splat(grid.largest));
  const Float element = rounding == Rounding::kRint
                            ? nearest_step(grid, most(binade(scaled), splat(grid.smallest_normal)), scaled)
                            : snap(grid, rounding, scaled, splat(0));
  const Float error = fused(element, splat(-1) * candidate.weight, in_units);
  return fused(error, error, sum);
}
