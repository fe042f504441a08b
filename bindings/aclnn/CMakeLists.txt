# A library of its own, so that libgatequant never defines a name that a CANN install has.
add_library(gatequant_aclnn SHARED aclnn.cc)
add_library(gatequant::aclnn ALIAS gatequant_aclnn)
target_link_libraries(gatequant_aclnn PUBLIC gatequant PRIVATE gatequant_internal)
set_target_properties(gatequant_aclnn PROPERTIES
  EXPORT_NAME aclnn INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
gatequant_install_library(gatequant_aclnn "acl*")
